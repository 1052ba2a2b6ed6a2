/* Refuses a missing argument of a public call. */
#pragma once

#include "platform/error.h"

#define REQUIRE(argument)                                                     \
    do {                                                                      \
        if (!(argument))                                                      \
            return FAIL(TL_ERR_INVALID, "%s: needs %s", __func__, #argument); \
    } while (0)
