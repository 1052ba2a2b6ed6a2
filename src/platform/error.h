/* The calling thread's last error message. */
#pragma once

#include <towline/towline.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Arguments may point into the message that is being replaced. `%m` prints errno. */
PRINTF_LIKE(1) __attribute__((cold)) void error_set(const char *format, ...);

/* A macro, so that the compiler and the analyser see which status comes back. */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))
#define FAIL_NO_MEMORY(what) FAIL(TL_ERR_NO_MEMORY, "out of memory for %s", what)
