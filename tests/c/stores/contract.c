/* The contract, on one store. Usage: stores_contract KIND [direct] [atomic] [gpu] [OPTION=VALUE]...
 * It works in a fresh folder below the current one; an object store's options name a bucket. */
#include "support/arrays.h"
#include "support/usage.h"

#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#define MAX_OPTIONS 16
#define LARGE (12 * MIB + 13) /* several batches, and several parts */

static const char *kind;
static tl_option options[MAX_OPTIONS];
static size_t option_count;
static uint32_t extra_flags;
static char folder[] = "store-test-XXXXXX";
static tl_peer *store;

static bool writes_whole(void)
{
    return extra_flags & TL_ITEM_ATOMIC || strcmp(kind, "file") != 0;
}

static void open_store(size_t pool_size)
{
    open_us("", pool_size);
    tl_peer_release(store);
    assert_ok(tl_store_open(us.agent, kind, options, option_count, &store));
}

static const char *path_of(const char *name)
{
    static _Thread_local char path[128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static tl_region_id item(const char *name, uint32_t flags, int64_t size)
{
    tl_region_info info;
    flags |= flags ? extra_flags : extra_flags & TL_ITEM_DIRECT;
    assert_ok(tl_store_register(store, path_of(name), flags, size, &info, sizeof info));
    return info.id;
}

static int64_t size_of(const char *name)
{
    int64_t size;
    assert_ok(tl_store_query(store, &(const char *){path_of(name)}, 1, &size));
    return size;
}

static tl_transfer *saving(const char *name, size_t size, tl_region_id *id)
{
    *id = item(name, TL_ITEM_CREATE, (int64_t)size);
    return keep_transfer(transfer_between(self, us.main.id, 0, store, *id, 0, size));
}

static void save(const char *name, size_t size)
{
    tl_region_id id;
    assert_ok(run(saving(name, size, &id)));
    assert_ok(tl_store_deregister(store, id));
}

static tl_transfer *loading(const char *name, size_t size, tl_region_id *id)
{
    *id = item(name, 0, (int64_t)size);
    return keep_transfer(transfer_between(store, *id, 0, self, us.main.id, 0, size));
}

static void assert_holds(const char *name, const uint8_t *expected, size_t size)
{
    tl_region_id id;
    memset(us.main.bytes, 0, size);
    assert_int_equal(size_of(name), size);
    assert_ok(run(loading(name, size, &id)));
    assert_same_bytes(us.main.bytes, expected, size);
    assert_guards_untouched(&us.main);
}

static tl_layout *chosen(tl_peer *owner, tl_region_id id, size_t size, const uint32_t *numbers,
                         size_t count)
{
    tl_layout *all = layout_of(owner, id, (tl_run){0, size, size, count}), *selection;
    assert_ok(tl_layout_select(all, numbers, count, TL_UINT32, &selection));
    return keep_layout(selection);
}

TEST(what_is_written_is_read_back_at_any_size)
{
    open_store(LARGE);
    uint8_t *expected = pool_pattern(&us.main);
    static const size_t sizes[] = {0, 1, 4095, 4096, 70001, 4 * MIB, 5 * MIB + 1, LARGE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        save("sized", sizes[i]);
        assert_holds("sized", expected + GUARD, sizes[i]);
    }
    free(expected);
}

TEST(scattered_memory_is_gathered_and_scattered_blocks_are_read)
{
    enum { SIZE = 3001, COUNT = 700 }; /* more pieces than one access holds */
    open_store(SIZE * COUNT);
    uint8_t *before = pool_pattern(&us.main);
    uint32_t saved[COUNT], wanted[COUNT], places[COUNT];
    random_order(saved, COUNT);
    random_order(wanted, COUNT);
    random_order(places, COUNT);
    tl_layout *whole = layout_of(store, item("gathered", TL_ITEM_CREATE, SIZE * COUNT),
                                 (tl_run){0, SIZE, SIZE, COUNT});
    assert_ok(run(transfer_of(chosen(self, us.main.id, SIZE, saved, COUNT), whole)));
    tl_transfer *read =
        transfer_of(chosen(store, item("gathered", 0, TL_ITEM_SIZE), SIZE, wanted, COUNT),
                    chosen(self, us.main.id, SIZE, places, COUNT));
    assert_ok(run(read));
    for (size_t i = 0; i < COUNT; i++)
        assert_same_bytes(us.main.bytes + places[i] * SIZE,
                          before + GUARD + saved[wanted[i]] * SIZE, SIZE);
    assert_guards_untouched(&us.main);
    assert_string_equal(transfer_info(read).transport, kind);
    assert_int_equal(transfer_info(read).bytes_done, SIZE * COUNT);
    free(before);
}

TEST(arrays_are_read_from_an_item_and_a_group_saves_two)
{
    open_store(POOL_SIZE);
    uint8_t *saved = pool_pattern(&us.main);
    tl_run all = {0, POOL_SIZE, 0, 1};
    tl_layout *sources[] = {main_blocks(POOL_SIZE, 1), main_blocks(POOL_SIZE, 1)};
    tl_layout *items[] = {layout_of(store, item("first", TL_ITEM_CREATE, POOL_SIZE), all),
                          layout_of(store, item("second", TL_ITEM_CREATE, POOL_SIZE), all)};
    tl_transfer *group;
    assert_ok(tl_transfer_create_group(sources, items, 2, &group));
    assert_ok(run(keep_transfer(group)));
    for (int round = 0; round < 6; round++) {
        struct array pair[2];
        do
            random_arrays(pair);
        while (array_bytes(pair) / pair->size > 40); /* an object store takes a request for each */
        refill_main(&us, NULL);
        uint8_t *expected = pool_pattern(&us.main);
        for (uint64_t i = 0, bytes = array_bytes(pair); i < bytes; i++)
            expected[GUARD + array_offset(pair + 1, i)] = saved[GUARD + array_offset(pair, i)];
        tl_region_id id = item(round % 2 ? "first" : "second", 0, POOL_SIZE);
        assert_ok(
            run(transfer_of(array_layout(pair, layout_of(store, id, pair->blocks)),
                            array_layout(pair + 1, layout_of(self, us.main.id, pair[1].blocks)))));
        assert_same_bytes(us.main.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
        free(expected);
    }
    free(saved);
}

TEST(one_transfer_writes_many_items_and_a_query_finds_them)
{
    enum { SIZE = 5000, COUNT = 150 };
    open_store(SIZE * COUNT);
    uint8_t *before = pool_pattern(&us.main);
    tl_layout *parts[COUNT], *joined;
    char names[2 * COUNT][128];
    const char *asked[2 * COUNT];
    int64_t sizes[2 * COUNT];
    for (size_t i = 0; i < 2 * COUNT; i++) {
        char name[32];
        snprintf(name, sizeof name, "many %zu", i);
        snprintf(names[i], sizeof names[i], "%s", path_of(name));
        asked[i] = names[i];
        if (i % 2 == 0)
            parts[i / 2] =
                layout_of(store, item(name, TL_ITEM_CREATE, SIZE), (tl_run){0, SIZE, 0, 1});
    }
    assert_ok(tl_layout_join(parts, COUNT, &joined));
    assert_ok(run(transfer_of(layout_of(self, us.main.id, (tl_run){0, SIZE, SIZE, COUNT}),
                              keep_layout(joined))));
    assert_ok(tl_store_query(store, asked, 2 * COUNT, sizes));
    for (size_t i = 0; i < 2 * COUNT; i++)
        assert_int_equal(sizes[i], i % 2 ? -1 : SIZE);
    assert_holds("many 298", before + GUARD + 149 * SIZE, SIZE);
    free(before);
}

TEST(a_notification_follows_the_data_and_never_a_failure)
{
    open_store(POOL_SIZE);
    tl_region_id id;
    tl_transfer *write = saving("noted", MIB, &id);
    assert_ok(tl_transfer_set_notification(write, "saved", 5));
    assert_ok(tl_transfer_post(write));
    assert_notified(us.agent, tl_peer_name(self), "saved");
    assert_int_equal(size_of("noted"), MIB);
    assert_ends(write, TL_OK);

    tl_transfer *read = loading("noted", MIB + 1, &id);
    assert_ok(tl_transfer_set_notification(read, "loaded", 6));
    assert_fails(run(read), TL_ERR_RANGE, "noted");
    assert_int_equal(agent_info(us.agent).notifications_waiting, 0);
    assert_ok(run(loading("noted", MIB, &id)));
}

TEST(mistakes_are_refused_and_change_nothing)
{
    open_store(POOL_SIZE);
    uint8_t *before = pool_pattern(&us.main);
    tl_region_info info;
    tl_layout *layout;
    tl_transfer *transfer;
    assert_fails(tl_store_register(store, path_of("absent"), 0, TL_ITEM_SIZE, &info, sizeof info),
                 TL_ERR_NOT_FOUND, "absent");
    save("kept", 9000);
    tl_region_id reading = item("kept", 0, TL_ITEM_SIZE);
    assert_fails(tl_layout_create(store, reading, &(tl_run){1, 9000, 0, 1}, 1, &layout),
                 TL_ERR_RANGE, "kept");
    assert_fails(tl_transfer_create(layout_of(self, us.main.id, (tl_run){0, 8, 0, 1}),
                                    layout_of(store, reading, (tl_run){0, 8, 0, 1}), &transfer),
                 TL_ERR_DENIED, "read-only");
    if (writes_whole()) {
        tl_layout *shuffled =
            chosen(store, item("kept", TL_ITEM_WRITE, 9000), 3000, (uint32_t[]){0, 2, 1}, 3);
        assert_fails(
            run(transfer_of(layout_of(self, us.main.id, (tl_run){7, 9000, 0, 1}), shuffled)),
            TL_ERR_RANGE, "written whole");
    }
    assert_holds("kept", before + GUARD, 9000);
    free(before);
}

enum ending { CANCEL, DEREGISTER_MEMORY, DEREGISTER_ITEM, CLOSE_STORE, CLOSE_AGENT, ENDINGS };

/* Ends it at a random moment. Unless it had succeeded by then, it fails. */
static bool interrupt(tl_transfer *transfer, tl_region_id id, enum ending ending)
{
    assert_ok(tl_transfer_post(transfer));
    pause_for((int64_t)random_below(3 * MILLISECOND));
    if (ending == CANCEL)
        tl_transfer_cancel(transfer);
    else if (ending == DEREGISTER_MEMORY)
        assert_ok(tl_deregister(us.agent, us.main.id));
    else if (ending == DEREGISTER_ITEM)
        assert_ok(tl_store_deregister(store, id));
    else if (ending == CLOSE_STORE)
        assert_ok(tl_peer_remove(store));
    else
        tl_agent_close(us.agent);
    if (ending == DEREGISTER_ITEM)
        tl_transfer_wait(transfer, PATIENCE);
    memset(us.main.bytes, 0xee, LARGE);
    tl_status status = tl_transfer_wait(transfer, PATIENCE);
    static const tl_status expected[] = {TL_ERR_CANCELLED, TL_ERR_STALE, TL_ERR_STALE,
                                         TL_ERR_CLOSED, TL_ERR_CLOSED};
    require(status == TL_OK || status == expected[ending]);
    return status == TL_OK;
}

TEST(once_a_read_is_ended_nothing_touches_its_memory)
{
    open_store(LARGE);
    save("long", LARGE);
    for (int round = 0; round < 3 * ENDINGS; round++) {
        start_over();
        open_store(LARGE);
        tl_region_id id;
        tl_transfer *read = loading("long", LARGE, &id);
        interrupt(read, id, round % ENDINGS);
        tl_agent_close(us.agent);
        require(us.main.bytes[0] == 0xee && !memcmp(us.main.bytes, us.main.bytes + 1, LARGE - 1));
    }
}

TEST(an_interrupted_write_never_succeeds_with_later_bytes_or_shows_half_an_atomic_item)
{
    for (int round = 0; round < 2 * ENDINGS; round++) {
        char name[32];
        snprintf(name, sizeof name, "torn %d", round);
        start_over();
        open_store(LARGE);
        uint8_t *before = pool_pattern(&us.main);
        tl_region_id id;
        tl_transfer *write = saving(name, LARGE, &id);
        bool succeeded = interrupt(write, id, round % ENDINGS);
        start_over();
        open_store(LARGE);
        if (succeeded || (writes_whole() && size_of(name) >= 0))
            assert_holds(name, before + GUARD, LARGE);
        free(before);
    }
}

static void *churn(void *argument)
{
    size_t number = (size_t)argument, size = 100003, offset = 2 * number * size;
    char name[32];
    snprintf(name, sizeof name, "thread %zu", number);
    for (uint64_t round = 0; round < 15; round++) {
        fill_pattern(us.main.bytes + offset, size, round);
        for (int is_read = 0; is_read < 2; is_read++) {
            tl_region_id id = item(name, is_read ? 0 : TL_ITEM_CREATE, (int64_t)size);
            tl_transfer *transfer =
                is_read ? transfer_between(store, id, 0, self, us.main.id, offset + size, size)
                        : transfer_between(self, us.main.id, offset, store, id, 0, size);
            assert_ok(run(transfer));
            tl_transfer_release(transfer);
            assert_ok(tl_store_deregister(store, id));
        }
        assert_same_bytes(us.main.bytes + offset + size, us.main.bytes + offset, size);
    }
    return NULL;
}

TEST(threads_share_a_store)
{
    open_store(POOL_SIZE);
    pthread_t threads[6];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        require(!pthread_create(&threads[i], NULL, churn, (void *)i));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(agent_info(us.agent).live_transfers, 0);
}

TEST(small_reads_leave_nothing_behind)
{
    enum { BATCH = 50, SIZE = 4096 };
    if (IS_ON_GPU(setup->ours))
        skip_because("pinned buffers are counted in gpu_transfers/");
    open_store(BATCH * SIZE);
    save("read often", SIZE);
    tl_region_id id = item("read often", 0, SIZE);
    /* Workers and connections are made as they are needed, up to a limit. */
    struct usage most = usage_of(NULL);
    most.heap += 72 * MIB; /* 32 workers, each with lists and a buffer of about 1 MiB */
    most.descriptors += 128;
    int batches = strcmp(kind, "file") == 0 ? LONG_ROUNDS(1000000 / BATCH, 100) : 12;
    for (int round = 0; round < batches; round++) {
        tl_transfer *reads[BATCH];
        for (size_t i = 0; i < BATCH; i++) {
            reads[i] = transfer_between(store, id, 0, self, us.main.id, i * SIZE, SIZE);
            assert_ok(tl_transfer_post(reads[i]));
        }
        for (size_t i = 0; i < BATCH; i++) {
            if (round % 2 == 0) /* the others are released in flight */
                assert_ends(reads[i], TL_OK);
            tl_transfer_release(reads[i]);
        }
    }
    assert_back_at(NULL, most);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type;
    /* Nothing but the items themselves may be left. */
    return path[walk->base] == '.' || remove(path);
}

int main(int argc, char **argv)
{
    prepare_suite(1, argv, "shm");
    kind = argc > 1 ? argv[1] : "file";
    for (int i = 2; i < argc && option_count < MAX_OPTIONS; i++) {
        char *value = argv[i], *name = strsep(&value, "=");
        if (value)
            options[option_count++] = (tl_option){name, value};
        else if (strcmp(name, "gpu") == 0)
            choose_setup("gpu_ipc");
        else
            extra_flags |= strcmp(name, "direct") == 0 ? TL_ITEM_DIRECT : TL_ITEM_ATOMIC;
    }
    if (!mkdtemp(folder))
        return 1;
    const struct CMUnitTest tests[] = {
        CASE(what_is_written_is_read_back_at_any_size),
        CASE(scattered_memory_is_gathered_and_scattered_blocks_are_read),
        CASE(arrays_are_read_from_an_item_and_a_group_saves_two),
        CASE(one_transfer_writes_many_items_and_a_query_finds_them),
        CASE(a_notification_follows_the_data_and_never_a_failure),
        CASE(mistakes_are_refused_and_change_nothing),
        CASE(once_a_read_is_ended_nothing_touches_its_memory),
        CASE(an_interrupted_write_never_succeeds_with_later_bytes_or_shows_half_an_atomic_item),
        CASE(threads_share_a_store),
        CASE(small_reads_leave_nothing_behind),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    tl_peer_release(store);
    return nftw(folder, remove_entry, 4, FTW_DEPTH) || failures;
}
