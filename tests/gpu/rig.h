/* What the cases in cases/ need from their runner: primitives.cu on a GPU, and
 * tests/c/device/primitives.c on the emulation. So the cases are both C11 and CUDA C++.
 *
 * A runner also defines KERNEL, TEST, require, assert_same_bytes and ROUNDS before it includes
 * them.
 */
#pragma once

#include <stdlib.h>
#include <string.h>
#include <towline/device/primitives.h>

/* In nanoseconds. Only a failing case waits the first; the second is for waits that must fail. */
#define LONG_WAIT 20000000000ull
#define SHORT_WAIT 200000ull

/* Runs the kernel to its end, with all blocks resident. It gets a copy of `state` in the GPU's
 * memory, which is copied back. Launches in a row with the same state see it at one address. */
static void launch(void (*kernel)(void *), unsigned blocks, unsigned threads, void *state,
                   size_t size);

static unsigned warp_size(void);

/* Zeroed memory that the host and a running kernel share. It lasts until the case ends. */
static void *pinned(size_t size);

/* Seeded. */
static tl_u64 pick_below(tl_u64 limit);

#define NEW(type) ((struct type *)pinned(sizeof(struct type)))

static void scramble(void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)bytes)[i] = (unsigned char)pick_below(256);
}

#define SCOPES 4

/* Multi-warp groups have two warps. */
TL_DEVICE tl_group group_of(tl_u32 scope)
{
    if (scope == TL_SCOPE_THREAD)
        return tl_thread_group();
    if (scope == TL_SCOPE_WARP)
        return tl_warp_group();
    return scope == TL_SCOPE_BLOCK ? tl_block_group() : tl_multiwarp_group(2);
}

/* The block that makes one whole group. */
static unsigned threads_for(unsigned scope)
{
    return scope == TL_SCOPE_THREAD ? 1 : scope * warp_size() - (scope == TL_SCOPE_BLOCK ? 7 : 0);
}

TL_DEVICE tl_deadline patiently(void)
{
    return tl_deadline_after(LONG_WAIT, 0);
}

TL_DEVICE tl_deadline briefly(void)
{
    return tl_deadline_after(SHORT_WAIT, 0);
}

/* A kernel's assertion. It notes its line in the state's `failed_line`, and goes on, so that the
 * thread still reaches its barriers. */
#define expect(state, condition) \
    ((condition) ? (void)0 : tl_store_release(&(state)->failed_line, __LINE__))

#define RUN(kernel, blocks, threads, state)                                                        \
    do {                                                                                           \
        launch(kernel, blocks, threads, state, sizeof *(state));                                   \
        if ((state)->failed_line)                                                                  \
            fail_at(__FILE__, (int)(state)->failed_line, "%s", "a kernel's expectation is false"); \
    } while (0)
