/* A bad call gives the right status and a message that names the cause, and changes nothing. */
#include "support/fixture.h"

#include <sys/mman.h>
#include <unistd.h>

#define SIZE (4 * KIB)

TEST(a_block_outside_its_region_is_named)
{
    static const struct {
        tl_run run;
        const char *message;
    } cases[] = {
        {{SIZE - 7, 8, 0, 1},
         "block 0 (8 bytes at offset 4089) is outside region 'main' of 'them'"},
        {{0, 8, 1024, 5}, "block 4 (8 bytes at offset 4096)"},
        {{SIZE + 1, 0, 0, 1}, "block 0"},
        {{UINT64_MAX, 2, 0, 1}, "block 0"},
        {{1, UINT64_MAX, 0, 1}, "block 0"},
        {{8, 8, UINT64_MAX, 2}, "block 1"},
        {{0, 8, 1ULL << 63, 3}, "block 1"},
    };
    open_pair("", "", SIZE);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tl_layout *layout = NULL;
        tl_run run = cases[i].run;
        assert_fails(tl_layout_create(peer, them.node.main.id, &run, 1, &layout), TL_ERR_RANGE,
                     cases[i].message);
        run.start += (uintptr_t)them.node.main.bytes;
        if (run.size)
            assert_fails(tl_layout_create(peer, TL_BY_ADDRESS, &run, 1, &layout), TL_ERR_RANGE,
                         "block ");
        assert_null(layout);
    }
}

TEST(an_unknown_region_is_not_found)
{
    open_pair("", "", SIZE);
    tl_layout *layout;
    tl_region_info info;
    void *metadata;
    size_t size;
    assert_fails(tl_layout_create(peer, us.main.id, &(tl_run){0, 1, 0, 1}, 1, &layout),
                 TL_ERR_NOT_FOUND, "'them'");
    assert_fails(tl_region_find(peer, "kv", &info, sizeof info), TL_ERR_NOT_FOUND,
                 "'them' has no region 'kv'");
    assert_fails(tl_deregister(us.agent, them.node.main.id), TL_ERR_NOT_FOUND, "not registered");
    assert_fails(
        tl_metadata_export_partial(us.agent, (tl_region_id[]){us.main.id, 1}, 2, &metadata, &size),
        TL_ERR_NOT_FOUND, "region 1 of those given");
}

TEST(a_slice_stays_within_its_layout)
{
    static const struct {
        uint64_t first, count;
        int64_t step;
    } cases[] = {{10, 1, 1},         {5, 6, 1},         {3, 5, -1},       {0, UINT64_MAX, 0},
                 {UINT64_MAX, 2, 1}, {0, 3, INT64_MIN}, {1, 3, INT64_MAX}};
    open_us("", SIZE);
    tl_layout *ten = layout_of(self, us.main.id, (tl_run){0, 8, 8, 10}), *slice;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(tl_layout_slice(ten, cases[i].first, cases[i].count, cases[i].step, &slice),
                     TL_ERR_RANGE, "there are 10 blocks");
}

TEST(unequal_lengths_are_refused)
{
    static const struct {
        tl_run source, destination;
        const char *message;
    } cases[] = {
        {{0, 8, 8, 3}, {0, 8, 8, 4}, "the source has 3 blocks and the destination has 4"},
        {{0, 8, 8, 2}, {0, 4, 4, 4}, "the source has 2 blocks and the destination has 4"},
        {{0, 8, 8, 3}, {0, 9, 9, 3}, "block 0 has 8 bytes at the source and 9"},
        {{0, 8, 8, 3}, {0, 25, 0, 1}, "the source has 24 bytes and the destination has 25"},
        {{0, 8, 8, 0}, {0, 8, 0, 1}, "the source has 0 bytes"},
    };
    open_pair("", "", SIZE);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tl_transfer *transfer = NULL;
        assert_fails(tl_transfer_create(layout_of(self, us.main.id, cases[i].source),
                                        layout_of(peer, them.node.main.id, cases[i].destination),
                                        &transfer),
                     TL_ERR_INVALID, cases[i].message);
        assert_null(transfer);
    }
    assert_int_equal(peer_info(peer).state, TL_PEER_IDLE);
}

TEST(layouts_of_the_wrong_owners_are_refused)
{
    const tl_run eight = {0, 8, 0, 1};
    open_pair("", "", SIZE);
    tl_layout *ours = layout_of(self, us.main.id, eight),
              *theirs = layout_of(peer, them.node.main.id, eight), *joined;
    tl_transfer *transfer;
    assert_fails(tl_transfer_create(theirs, theirs, &transfer), TL_ERR_INVALID, "own memory");
    assert_fails(tl_layout_join((tl_layout *[]){ours, theirs}, 2, &joined), TL_ERR_INVALID,
                 "layout 1 does not belong to 'us'");
    tl_agent *other;
    assert_ok(agent_create("other", "", &other));
    tl_layout *foreign = layout_of(tl_agent_self(other), TL_BY_ADDRESS, (tl_run){0});
    tl_agent_release(other);
    assert_fails(tl_transfer_create(ours, foreign, &transfer), TL_ERR_INVALID, "different agents");
    assert_fails(tl_peer_remove(self), TL_ERR_INVALID, "cannot remove itself");
}

TEST(a_copy_whose_sides_overlap_is_refused)
{
    open_us("", SIZE);
    tl_layout *even = layout_of(self, us.main.id, (tl_run){0, 8, 16, 100}),
              *odd = layout_of(self, us.main.id, (tl_run){8, 8, 16, 100}),
              *shifted = layout_of(self, us.main.id, (tl_run){7, 8, 16, 100});
    tl_transfer *transfer;
    assert_fails(tl_transfer_create(even, shifted, &transfer), TL_ERR_INVALID, "overlap");
    assert_ok(run(transfer_of(even, even)));
    assert_pool_untouched(&us.main);
    assert_ok(run(transfer_of(even, odd)));
    assert_same_bytes(us.main.bytes + 1592, us.main.bytes + 1584, 8);
}

TEST(a_bad_registration_registers_nothing)
{
    char too_long[TL_MAX_NAME + 2] = "";
    memset(too_long, 'n', TL_MAX_NAME + 1);
    open_us("", SIZE);
    tl_agent *agent = us.agent;
    uint8_t *bytes = us.main.bytes;
    tl_region_id id;
    assert_fails(tl_register(agent, NULL, 8, 0, NULL, &id), TL_ERR_RANGE, "not all mapped");
    assert_fails(tl_register(agent, bytes, SIZE_MAX, 0, NULL, &id), TL_ERR_RANGE, "not all mapped");
    assert_fails(tl_register(agent, bytes, 8, TL_REGION_SHAREABLE, NULL, &id), TL_ERR_INVALID,
                 "flags");
    assert_fails(tl_register(agent, bytes, 8, 0, "main", &id), TL_ERR_INVALID, "'main'");
    assert_fails(tl_register(agent, bytes, 8, 0, "a\nb", &id), TL_ERR_INVALID, "control");
    assert_fails(tl_register(agent, bytes, 8, 0, too_long, &id), TL_ERR_INVALID, "255");
    assert_int_equal(agent_info(agent).regions, 2);
    assert_fails(agent_create(too_long, "", &agent), TL_ERR_INVALID, "255");
    assert_fails(agent_create("", "", &agent), TL_ERR_INVALID, "name");
}

TEST(memory_that_would_fault_is_refused)
{
    open_us("", SIZE);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *bytes = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(bytes != MAP_FAILED);
    require(!mprotect(bytes + page, page, PROT_READ));
    require(!mprotect(bytes + 2 * page, page, PROT_NONE));
    tl_region_id id;
    assert_fails(tl_register(us.agent, bytes, page + 1, 0, NULL, &id), TL_ERR_DENIED, "read-only");
    assert_fails(tl_register(us.agent, bytes, 2 * page + 1, TL_REGION_READ_ONLY, NULL, &id),
                 TL_ERR_DENIED, "cannot read");
    assert_ok(tl_register(us.agent, bytes + 1, page - 1, 0, NULL, &id));
    assert_ok(tl_deregister(us.agent, id));
    assert_ok(tl_register(us.agent, bytes, 2 * page, TL_REGION_READ_ONLY, NULL, &id));
    assert_ok(tl_deregister(us.agent, id));
    munmap(bytes, 3 * page);
}

TEST(shareable_memory_is_freed_once_and_outlasts_its_regions)
{
    void *memory;
    tl_region_id region;
    open_us("", SIZE);
    assert_status(tl_memory_alloc(SIZE_MAX, &memory), TL_ERR_NO_MEMORY);
    assert_ok(tl_memory_alloc(SIZE, &memory));
    assert_ok(tl_register(us.agent, memory, SIZE, 0, NULL, &region));
    assert_fails(tl_memory_free((char *)memory + 1), TL_ERR_NOT_FOUND, "tl_memory_alloc");
    assert_ok(tl_memory_free(memory));
    assert_status(tl_memory_free(memory), TL_ERR_NOT_FOUND);
    assert_ok(run(keep_transfer(transfer_between(self, region, 0, self, us.main.id, 0, SIZE))));
    assert_same_bytes(us.main.bytes, (uint8_t[SIZE]){0}, SIZE);
}

TEST(null_is_refused_or_ignored)
{
    open_us("", SIZE);
    assert_fails(tl_agent_create(NULL, NULL, 0, NULL), TL_ERR_INVALID, "tl_agent_create");
    assert_fails(tl_register(us.agent, NULL, 0, 0, NULL, NULL), TL_ERR_INVALID, "tl_register");
    assert_status(tl_peer_add(us.agent, NULL, 1, &peer), TL_ERR_INVALID);
    assert_status(tl_layout_create(self, us.main.id, NULL, 1, NULL), TL_ERR_INVALID);
    assert_status(tl_transfer_create(NULL, NULL, NULL), TL_ERR_INVALID);
    assert_status(tl_transfer_post(NULL), TL_ERR_INVALID);
    assert_status(tl_transfer_wait(NULL, 0), TL_ERR_INVALID);
    assert_status(tl_notify(self, NULL, 1, NULL), TL_ERR_INVALID);
    assert_ok(tl_memory_free(NULL));
    tl_agent_release(NULL);
    tl_peer_release(NULL);
    tl_layout_release(NULL);
    tl_transfer_release(NULL);
    tl_transfer_detach(NULL);
    tl_queue_release(NULL);
    tl_notification_release(NULL);
}

TEST(a_struct_of_another_version_is_filled_to_its_own_size)
{
    open_us("", SIZE);
    struct {
        tl_agent_info known;
        uint64_t newer;
    } info;
    memset(&info, 0xff, sizeof info);
    assert_ok(tl_agent_describe(us.agent, &info.known, offsetof(tl_agent_info, peers)));
    require(info.known.regions == 2 && info.known.peers == UINT64_MAX);
    assert_ok(tl_agent_describe(us.agent, &info.known, sizeof info));
    require(info.known.peers == 0 && info.newer == 0);
}

TEST(every_status_has_a_name_of_its_own)
{
    for (tl_status one = TL_ERR_CLOSED; one <= TL_PENDING; one++) {
        assert_string_not_equal(tl_status_name(one), "unknown");
        for (tl_status other = TL_ERR_CLOSED; other < one; other++)
            assert_string_not_equal(tl_status_name(one), tl_status_name(other));
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_block_outside_its_region_is_named),
        CASE(an_unknown_region_is_not_found),
        CASE(a_slice_stays_within_its_layout),
        CASE(unequal_lengths_are_refused),
        CASE(layouts_of_the_wrong_owners_are_refused),
        CASE(a_copy_whose_sides_overlap_is_refused),
        CASE(a_bad_registration_registers_nothing),
        CASE(memory_that_would_fault_is_refused),
        CASE(shareable_memory_is_freed_once_and_outlasts_its_regions),
        CASE(null_is_refused_or_ignored),
        CASE(a_struct_of_another_version_is_filled_to_its_own_size),
        CASE(every_status_has_a_name_of_its_own),
    };
    return RUN_SUITE(tests, "shm");
}
