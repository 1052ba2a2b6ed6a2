/* Assertions that say what went wrong, and seeded randomness. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <towline/towline.h>

/* How long anything may take. Only a failing test waits this long. */
#define PATIENCE (20 * SECOND)

#ifdef SANITIZED
#define IS_SANITIZED true
#else
#define IS_SANITIZED false
#endif

#define ROUNDS(plain, sanitized) (IS_SANITIZED ? (sanitized) : (plain))
/* `make test LABEL=long` asks for the first. */
#define LONG_ROUNDS(many, usual) (getenv("TEST_LONG") ? (many) : (usual))

/* A test that has no use for cmocka's state. */
#define TEST(name) static void name(void **state __attribute__((unused)))

#define HERE __FILE__, __LINE__

/* Unlike cmocka's own assertions, these also report from other threads and from children. */
#define require(condition) ((condition) ? (void)0 : fail_at(HERE, "%s is false", #condition))
#define assert_status(call, status) check_status(HERE, #call, call, status, NULL)
#define assert_ok(call) assert_status(call, TL_OK)
#define assert_fails(call, status, words) check_status(HERE, #call, call, status, words)
#define assert_ends(transfer, status) assert_status(tl_transfer_wait(transfer, PATIENCE), status)
#define assert_contains(text, words) check_contains(HERE, text, words)
#define assert_same_bytes(actual, expected, size) check_bytes(HERE, actual, expected, size)

#define assert_eventually(condition)                                 \
    for (int64_t give_up_at = clock_now() + PATIENCE; !(condition);) \
    (clock_now() < give_up_at ? pause_for(100 * MICROSECOND)         \
                              : fail_at(HERE, "%s never came true", #condition))

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line,
                                                             const char *format, ...);
void check_status(const char *file, int line, const char *call, tl_status actual,
                  tl_status expected, const char *words);
void check_contains(const char *file, int line, const char *text, const char *words);
void check_bytes(const char *file, int line, const void *actual, const void *expected, size_t size);

void skip_because(const char *reason);
/* For a test that needs /proc/self/maps to tell what kind its memory is. */
void skip_if_mappings_are_unlisted(void);
void pause_for(int64_t duration);
bool is_readable(int fd, int64_t timeout);

/* Zeroed memory, or a failed test. */
void *allocate(size_t size);

/* Each thread has its own sequence, and each test starts it afresh. */
void random_seed(uint64_t seed);
uint64_t random_next(void);
uint64_t random_below(uint64_t limit);
void random_order(uint32_t *numbers, size_t count);

/* The same bytes for the same seed, in any process. */
void fill_pattern(void *bytes, size_t size, uint64_t seed);
