/* The device primitives' cases, on the emulation. The arguments are the warp size, and a pattern
 * that picks cases. */
#include "emulation/emulation.h"
#include "support/check.h"

#define KERNEL static void
#include "../../gpu/cases/all.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

static unsigned lanes;
static void *allocations[64];
static size_t allocation_count;

static void launch(void (*kernel)(void *), unsigned blocks, unsigned threads, void *state,
                   size_t size)
{
    (void)size;
    emulate((struct grid){.blocks = blocks, .threads = threads, .warp_size = lanes}, kernel, state);
}

static unsigned warp_size(void)
{
    return lanes;
}

static void *pinned(size_t size)
{
    require(allocation_count < COUNT_OF(allocations));
    return allocations[allocation_count++] = allocate(size);
}

static tl_u64 pick_below(tl_u64 limit)
{
    return random_below(limit);
}

static int start_afresh(void **state __attribute__((unused)))
{
    while (allocation_count)
        free(allocations[--allocation_count]);
    random_seed(lanes);
    return 0;
}

/* AddressSanitizer sees any access past a range, and a word that begins 8 bytes or more before it.
 */
TEST(a_copy_reads_nothing_outside_its_source)
{
#ifdef __SANITIZE_ADDRESS__
    const tl_group alone = {.scope = TL_SCOPE_THREAD, .size = 1, .width = 1, .count = 1};
    _Alignas(16) char to[128];
    for (size_t offset = 0; offset < 16; offset++) {
        for (size_t size = 0; size <= 100; size++) {
            char *from = allocate(offset + size);
            fill_pattern(from, offset + size, size);
            __asan_poison_memory_region(from, offset);
            for (size_t at = 0; at < 16; at++) {
                tl_copy(alone, to + at, from + offset, size);
                assert_same_bytes(to + at, from + offset, size);
            }
            free(from);
        }
    }
#else
    skip_because("only AddressSanitizer can see a stray read");
#endif
}

static void count_visit(void *argument)
{
    tl_group block = tl_block_group();
    tl_u64 *visits = (tl_u64 *)argument + tl_group_broadcast(block, block.index);
    tl_add_release(visits, 1);
}

TEST(the_emulation_runs_more_blocks_than_are_resident)
{
    tl_u64 visits[8] = {0};
    emulate((struct grid){.blocks = 7, .threads = 5, .warp_size = lanes, .resident = 2},
            count_visit, visits);
    for (size_t i = 0; i < COUNT_OF(visits); i++)
        assert_int_equal(visits[i], i < 7 ? 5 : 0);
}

#define LISTED(test) cmocka_unit_test_setup(test, start_afresh),

int main(int argc, char **argv)
{
    lanes = argc > 1 && strcmp(argv[1], "warp64") == 0 ? 64 : 32;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_copy_reads_nothing_outside_its_source),
        cmocka_unit_test(the_emulation_runs_more_blocks_than_are_resident), EACH_CASE(LISTED)};
    return cmocka_run_group_tests(tests, NULL, start_afresh);
}
