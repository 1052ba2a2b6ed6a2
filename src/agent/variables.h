/* Finding the TOWLINE_* variables that nothing reads, since each is a setting without effect. */
#pragma once

#include <stdbool.h>

#define VARIABLE_SIZE 128

struct unknown_variable {
    char name[VARIABLE_SIZE];
    char warning[2 * VARIABLE_SIZE]; /* names the nearest known variable, and never the value */
};

/* Whether an entry of `environ` sets such a variable; if so, describes it. */
bool variable_is_unknown(const char *entry, struct unknown_variable *unknown);
