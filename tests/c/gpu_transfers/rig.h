/* What the tests of the paths of GPU memory share. */
#pragma once

#include "standin/control.h"
#include "support/fixture.h"

static inline void inject_there(struct node *node, void *fault)
{
    (void)node;
    standin_inject(*(enum standin_fault *)fault, true);
}

static inline int undo_faults(void **state)
{
    for (enum standin_fault fault = 0; fault < STANDIN_FAULTS; fault++)
        standin_inject(fault, false);
    choose_setup("gpu_ipc");
    return clean_up(state);
}

static inline void move_main_and_compare(enum direction direction, uint64_t mapped)
{
    refill_main(&us, NULL);
    uint8_t *expected = pool_pattern(direction == READ ? &us.main : &them.node.main);
    uint8_t *source = pool_pattern(direction == READ ? &them.node.main : &us.main);
    memcpy(expected + GUARD, source + GUARD, POOL_SIZE);
    tl_transfer *transfer = main_transfer(direction, 0, POOL_SIZE);
    assert_ok(run(transfer));
    assert_int_equal(transfer_info(transfer).bytes_done, POOL_SIZE);
    assert_int_equal(transfer_info(transfer).bytes_mapped, mapped);
    if (direction == READ)
        assert_same_bytes(us.main.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
    else
        assert_child_holds(&them, expected);
    free(expected);
    free(source);
}

/* Chooses the set-up, unless it needs fabric handles and the stand-in poses as HIP. */
static inline bool choose_if_possible(const char *name)
{
    choose_setup(name);
    return setup->ours.memory != GPU_FABRIC || !strstr(getenv("GPU_STANDIN") ?: "", "hip");
}

#undef CASE
#define CASE(test) cmocka_unit_test_teardown(test, undo_faults)
