#include "injection/inject.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

static atomic_long countdown[2];
static const char *_Atomic failed_call;

void inject_at(enum injected kind, long number)
{
    failed_call = NULL;
    countdown[kind] = number;
}

const char *inject_stop(void)
{
    countdown[ALLOCATIONS] = countdown[SYSTEM_CALLS] = 0;
    return failed_call;
}

static bool is_due(enum injected kind, const char *name)
{
    if (countdown[kind] <= 0 || atomic_fetch_sub(&countdown[kind], 1) != 1)
        return false;
    failed_call = name;
    return true;
}

/* Each of these calls passes at most six words in registers, and returns one. */
#define WORDS long a, long b, long c, long d, long e, long f

#pragma GCC visibility push(default)
/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
#define WRAP(name, kind, result, error)             \
    long __real_##name(WORDS);                      \
    long __wrap_##name(WORDS);                      \
    long __wrap_##name(WORDS)                       \
    {                                               \
        if (!is_due(kind, #name))                   \
            return __real_##name(a, b, c, d, e, f); \
        errno = error;                              \
        return result;                              \
    }
#include "injection/calls.h"
/* NOLINTEND(bugprone-reserved-identifier) */
#pragma GCC visibility pop
