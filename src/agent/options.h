/* Reading an agent's options from the caller and the environment. */
#pragma once

#include "loop/options.h"

/* Free the options afterwards, whether or not this fails. */
tl_status options_load(struct options *options, const tl_option *given, size_t count);
void options_free(struct options *options);
