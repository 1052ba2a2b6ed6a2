/* Turning the cluster's secret into a key. An agent that cannot use its secret does not start. */
#pragma once

#include "loop/options.h"

#define MIN_SECRET_LENGTH 16

/* Errors: TL_ERR_INVALID, TL_ERR_UNSUPPORTED. No message holds any of the text. */
tl_status secret_load(struct secret *secret, const char *text);
void secret_free(struct secret *secret);
