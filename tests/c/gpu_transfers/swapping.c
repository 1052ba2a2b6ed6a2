/* Registered memory whose allocator replaces or removes its pages, as an engine's sleep mode does.
 */
#include "gpu_transfers/rig.h"
#include "support/leases.h"

#define CHUNK (256 * KIB) /* of the pools */

static const char *const setups[] = {"gpu_vmm", "gpu_fabric_shm", "gpu_fabric"};

/* One chunk in the middle gets new pages. All then hold a new pattern, but for the old pages. */
static void swap_a_chunk(struct node *node, void *unused)
{
    standin_swap_chunk(node->main.address + 5 * CHUNK);
    refill_main(node, NULL);
}

static void swap_source(enum direction direction)
{
    if (direction == READ)
        DO(&them, swap_a_chunk);
    else
        swap_a_chunk(&us, NULL);
}

static void set_asleep(struct node *node, void *is_asleep)
{
    standin_sleep(node->main.address, *(bool *)is_asleep);
}

static void put_source_to_sleep(enum direction direction, bool is_asleep)
{
    if (direction == READ)
        CALL(&them, set_asleep, &is_asleep);
    else
        set_asleep(&us, &is_asleep);
}

TEST(a_transfer_after_a_swap_moves_the_new_bytes_and_the_next_is_mapped_again)
{
    for (size_t i = 0; i < COUNT_OF(setups) && choose_if_possible(setups[i]); i++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            move_main_and_compare(direction, POOL_SIZE);
            swap_source(direction);
            move_main_and_compare(direction, 0);
            move_main_and_compare(direction, POOL_SIZE);
            require(!strstr(peer_info(peer).explanation, "GPU memory"));
            start_over();
        }
    }
}

TEST(a_leased_read_after_a_swap_moves_the_new_bytes)
{
    choose_setup("gpu_vmm");
    open_pair("", "", POOL_SIZE);
    move_main_and_compare(READ, POOL_SIZE);
    swap_source(READ);
    const tl_run all = {0, POOL_SIZE, 0, 1};
    assert_ok(run(transfer_of(redeem(peer, child_grant(&them, whole_pool()), all),
                              layout_of(self, us.main.id, all))));
    uint8_t *theirs = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes, theirs + GUARD, POOL_SIZE);
    free(theirs);
}

TEST(memory_without_pages_fails_a_transfer_and_harms_nobody)
{
    for (size_t i = 0; i < COUNT_OF(setups) && choose_if_possible(setups[i]); i++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            for (int was_mapped = 0; was_mapped < 2; was_mapped++) {
                put_source_to_sleep(direction, true);
                assert_fails(run(main_transfer(direction, 0, POOL_SIZE)), TL_ERR_SYSTEM,
                             "no pages");
                assert_fails(run(main_transfer(!direction, 0, 100)), TL_ERR_SYSTEM, "no pages");
                put_source_to_sleep(direction, false);
                move_main_and_compare(direction, POOL_SIZE);
            }
            start_over();
        }
    }
}

static void count_chunks(struct node *node, void *count)
{
    *(int64_t *)count = standin_count(STANDIN_CHUNK_MAPPINGS);
}

/* Has the child copy from our spare pool, and returns how many chunks it then has mapped. */
static int64_t their_chunks_after(tl_transfer *write)
{
    int64_t count = 0;
    assert_ok(run(write));
    CALL(&them, count_chunks, &count);
    return count;
}

/* Both engines sleep at once. We are idle, and the child goes on copying from another region. */
TEST(a_peer_lets_go_of_a_sleeping_engines_pages_whether_idle_or_not)
{
    choose_setup("gpu_vmm");
    open_pair("", "", POOL_SIZE);
    move_main_and_compare(READ, POOL_SIZE);
    require(standin_count(STANDIN_CHUNK_MAPPINGS));
    const tl_run byte = {0, 1, 0, 1};
    tl_transfer *write =
        transfer_of(layout_of(self, us.spare.id, byte), layout_of(peer, them.node.spare.id, byte));
    int64_t of_spare = their_chunks_after(write);
    move_main_and_compare(WRITE, POOL_SIZE);
    put_source_to_sleep(READ, true);
    put_source_to_sleep(WRITE, true);
    assert_eventually(their_chunks_after(write) <= of_spare);
    assert_eventually(!standin_count(STANDIN_CHUNK_MAPPINGS));
    put_source_to_sleep(WRITE, false);
    put_source_to_sleep(READ, false);
    swap_source(READ);
    move_main_and_compare(READ, POOL_SIZE);
}

TEST(the_owner_is_asked_only_about_the_chunks_that_were_read)
{
    enum { CHUNKS = 600 }; /* more than one question holds */
    choose_setup("gpu_vmm");
    open_pair("", "", CHUNKS * CHUNK);
    assert_ok(run(main_transfer(WRITE, 0, 1)));
    int64_t before = standin_count(STANDIN_ID_QUERIES);
    assert_ok(run(main_transfer(WRITE, CHUNK - GUARD - 1, 2)));
    require(standin_count(STANDIN_ID_QUERIES) - before < 10);

    const tl_run bytes = {0, 1, CHUNK, CHUNKS};
    tl_transfer *write = directed(WRITE, layout_of(self, us.main.id, bytes),
                                  layout_of(peer, them.node.main.id, bytes));
    assert_ok(run(write));
    assert_int_equal(transfer_info(write).bytes_mapped, CHUNKS);
    standin_swap_chunk(us.main.address + (CHUNKS - 1) * CHUNK);
    assert_ok(run(write));
    assert_int_equal(transfer_info(write).bytes_mapped, 0);
}

/* Within a process and a GPU the source is used in place, so no mapping keeps its old pages. */
TEST(a_source_of_this_process_that_has_no_pages_fails_a_transfer)
{
    choose_setup("gpu_vmm");
    open_us("", POOL_SIZE);
    struct node other;
    struct config config = us.config;
    strcpy(config.name, "other");
    node_open(&other, &config);
    tl_peer *neighbour = add_peer(agent_metadata(other.agent));
    const tl_run start = {0, KIB, 0, 1};
    tl_layout *ours = layout_of(self, us.spare.id, start);
    tl_transfer *transfers[] = {transfer_of(layout_of(neighbour, other.main.id, start), ours),
                                transfer_of(layout_of(self, us.main.id, start),
                                            layout_of(neighbour, other.spare.id, start)),
                                transfer_of(redeem(self, grant(&us, whole_pool()), start), ours)};
    for (size_t i = 0; i < COUNT_OF(transfers); i++) {
        for (int step = 0; step < 3; step++) {
            bool is_asleep = step == 1;
            set_asleep(i ? &us : &other, &is_asleep);
            if (is_asleep) {
                assert_fails(run(transfers[i]), TL_ERR_SYSTEM, "no pages");
                continue;
            }
            assert_ok(run(transfers[i]));
            assert_int_equal(transfer_info(transfers[i]).bytes_mapped, KIB);
        }
    }
    node_close(&other);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_transfer_after_a_swap_moves_the_new_bytes_and_the_next_is_mapped_again),
        CASE(a_leased_read_after_a_swap_moves_the_new_bytes),
        CASE(memory_without_pages_fails_a_transfer_and_harms_nobody),
        CASE(a_peer_lets_go_of_a_sleeping_engines_pages_whether_idle_or_not),
        CASE(the_owner_is_asked_only_about_the_chunks_that_were_read),
        CASE(a_source_of_this_process_that_has_no_pages_fails_a_transfer),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
