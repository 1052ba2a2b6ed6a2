/* What waits for a GPU: transfers for streams, and cancels and deregistrations for kernels. */
#include "standin/control.h"
#include "support/fixture.h"

#include <pthread.h>
#include <stdatomic.h>

#define MOMENT (30 * MILLISECOND)

static void *held_stream(void)
{
    void *stream = standin_stream_open(0);
    standin_stream_hold(stream, true);
    return stream;
}

TEST(a_transfer_after_a_stream_takes_what_the_stream_wrote)
{
    static const char *const setups[] = {"gpu_ipc", "gpu_tcp", "shm"};
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        choose_setup(setups[i]);
        connect_pair();
        standin_start();
        void *stream = held_stream();
        tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
        assert_ok(tl_transfer_set_notification(write, "landed", 6));
        assert_ok(tl_transfer_post_after(write, 0, stream));
        assert_status(tl_transfer_post(write), TL_ERR_BUSY);
        assert_works(&us, peer);
        assert_status(tl_transfer_wait(write, MOMENT), TL_PENDING);
        DO(&them, check_main_untouched);
        assert_child_not_notified();

        refill_main(&us, NULL);
        standin_stream_hold(stream, false);
        assert_ends(write, TL_OK);
        uint8_t *expected = pool_pattern(&them.node.main);
        memcpy(expected + GUARD, us.main.bytes, POOL_SIZE);
        assert_child_holds(&them, expected);
        assert_child_notified(&them, "us", "landed");
        free(expected);
        start_over();
        standin_stream_close(stream);
    }
    choose_setup("gpu_ipc");
}

TEST(transfers_after_one_stream_keep_their_order_and_hold_up_no_other)
{
    enum { COUNT = 3000 };
    connect_pair();
    void *stream = held_stream(), *idle = standin_stream_open(0);
    tl_transfer *writes[COUNT];
    char text[16];
    for (int i = 0; i < COUNT; i++) {
        writes[i] = transfer_between(self, us.main.id, 0, peer, them.node.main.id, 0, 0);
        int length = snprintf(text, sizeof text, "%d", i);
        assert_ok(tl_transfer_set_notification(writes[i], text, (size_t)length));
        assert_ok(tl_transfer_post_after(writes[i], 0, stream));
    }
    tl_transfer *other = main_transfer(WRITE, 0, 100);
    assert_ok(tl_transfer_post_after(other, 0, idle));
    assert_ends(other, TL_OK);
    standin_stream_hold(stream, false);
    for (int i = 0; i < COUNT; i++) {
        assert_ends(writes[i], TL_OK);
        tl_transfer_release(writes[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        snprintf(text, sizeof text, "%d", i);
        assert_child_notified(&them, "us", text);
    }
    standin_stream_close(stream);
    standin_stream_close(idle);
}

TEST(a_transfer_that_waits_for_a_stream_can_still_end)
{
    open_pair(SHORT_STALL, "", POOL_SIZE);
    void *stream = held_stream();
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    assert_ok(tl_transfer_post_after(read, 0, stream));
    tl_transfer_cancel(read);
    assert_ends(read, TL_ERR_CANCELLED);

    /* Longer than the stall timeout, because waiting for a stream is no stall. */
    assert_ok(tl_transfer_set_deadline(read, 700 * MILLISECOND));
    assert_ok(tl_transfer_post_after(read, 0, stream));
    assert_ends(read, TL_ERR_DEADLINE);

    assert_ok(tl_transfer_set_deadline(read, TL_FOREVER));
    assert_ok(tl_transfer_post_after(read, 0, stream));
    tl_agent_close(us.agent);
    assert_ends(read, TL_ERR_CLOSED);
    standin_stream_hold(stream, false);
    assert_pool_untouched(&us.main);
    standin_stream_close(stream);
}

TEST(a_wrong_stream_is_refused)
{
    connect_pair();
    void *stream = standin_stream_open(0);
    tl_transfer *write = main_transfer(WRITE, 0, 100);
    assert_status(tl_transfer_post_after(write, 1, stream), TL_ERR_INVALID);
    assert_status(tl_transfer_post_after(write, -1, NULL), TL_ERR_INVALID);
    standin_stream_capture(stream, true);
    assert_fails(tl_transfer_post_after(write, 0, stream), TL_ERR_INVALID, "captured");
    assert_status(transfer_info(write).status, TL_ERR_INVALID);
    DO(&them, check_main_untouched);
    /* A capture elsewhere does not stop transfers. */
    assert_works(&us, peer);
    standin_stream_capture(stream, false);
    standin_stream_close(stream);
}

static atomic_bool has_returned;

static void *cancel(void *transfer)
{
    tl_transfer_cancel(transfer);
    has_returned = true;
    return NULL;
}

static void *deregister(void *unused)
{
    deregister_main(&us, unused);
    has_returned = true;
    return NULL;
}

TEST(cancelling_and_deregistering_wait_for_a_kernel_that_was_launched)
{
    for (int round = 0; round < 4; round++) {
        bool cancels = round % 2;
        choose_setup(round / 2 ? "gpu_tcp" : "gpu_ipc");
        connect_pair();
        tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
        standin_hold_work(true);
        assert_ok(tl_transfer_post(read));
        assert_eventually(standin_count(STANDIN_PENDING_WORK) > 0);
        pthread_t thread;
        has_returned = false;
        require(!pthread_create(&thread, NULL, cancels ? cancel : deregister, read));
        pause_for(MOMENT);
        require(!has_returned);
        assert_status(tl_transfer_wait(read, 0), TL_PENDING);
        standin_hold_work(false);
        pthread_join(thread, NULL);
        refill_main(&us, NULL);
        assert_ends(read, cancels ? TL_ERR_CANCELLED : TL_ERR_STALE);
        assert_works(&us, peer);
        assert_pool_untouched(&us.main);
        start_over();
    }
    choose_setup("gpu_ipc");
}

static void count_mappings(struct node *node, void *count)
{
    (void)node;
    *(int64_t *)count = standin_count(STANDIN_IPC_MAPPINGS);
}

static int64_t their_mappings(void)
{
    int64_t count = 0;
    CALL(&them, count_mappings, &count);
    return count;
}

TEST(deregistering_is_busy_until_a_frozen_importer_thaws_or_dies)
{
    for (int dies = 0; dies < 2; dies++) {
        open_pair(SHORT_STALL, "", POOL_SIZE);
        assert_works(&us, peer);
        tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
        assert_ok(run(write));
        assert_int_equal(their_mappings(), 2);
        assert_ok(tl_deregister(us.agent, us.spare.id));
        assert_int_equal(their_mappings(), 1);

        child_freeze(&them);
        for (int again = 0; again < 2; again++)
            assert_fails(tl_deregister(us.agent, us.main.id), TL_ERR_BUSY, "may be frozen");
        assert_status(run(write), TL_ERR_STALE);
        (dies ? child_kill : child_thaw)(&them);
        assert_eventually(tl_deregister(us.agent, us.main.id) == TL_ERR_NOT_FOUND);
        if (!dies)
            assert_int_equal(their_mappings(), 0);
        start_over();
    }
}

/* The kernel is launched while the source is good, and runs after its owner has moved on. */
TEST(a_copy_that_ran_after_its_source_was_closed_does_not_count)
{
    open_pair("", SHORT_STALL, POOL_SIZE);
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    standin_hold_work(true);
    assert_ok(tl_transfer_post(read));
    assert_eventually(standin_count(STANDIN_PENDING_WORK) > 0);
    DO(&them, close_node);
    standin_hold_work(false);
    assert_ends(read, TL_ERR_DISCONNECTED);
    assert_eventually(standin_count(STANDIN_IPC_MAPPINGS) == 0);
}

struct twin {
    tl_region_id id;
    bool is_deregistered; /* or else the main region is */
};

static void register_twin(struct node *node, void *twin)
{
    assert_ok(
        pool_register(node->agent, &node->main, 0, POOL_SIZE, 0, NULL, &((struct twin *)twin)->id));
}

static void deregister_one(struct node *node, void *argument)
{
    const struct twin *twin = argument;
    assert_ok(tl_deregister(node->agent, twin->is_deregistered ? twin->id : node->main.id));
}

static void *release_work_soon(void *unused)
{
    pause_for(20 * MILLISECOND);
    standin_hold_work(false);
    return NULL;
}

TEST(blocks_named_by_address_outlive_one_of_two_regions_under_a_kernel)
{
    for (int round = 0; round < 4; round++) {
        bool is_source = round / 2;
        struct twin twin = {.is_deregistered = round % 2};
        open_pair("", "", POOL_SIZE);
        if (is_source)
            CALL(&them, register_twin, &twin);
        else
            register_twin(&us, &twin);
        tl_peer *owner = add_peer(child_metadata(&them));
        tl_transfer *read = transfer_of(
            layout_of(owner, TL_BY_ADDRESS, (tl_run){them.node.main.address, MIB, 0, 1}),
            layout_of(self, TL_BY_ADDRESS, (tl_run){us.main.address, MIB, 0, 1}));
        standin_hold_work(true);
        assert_ok(tl_transfer_post(read));
        assert_eventually(standin_count(STANDIN_PENDING_WORK) > 0);
        pthread_t thread;
        require(!pthread_create(&thread, NULL, release_work_soon, NULL));
        if (is_source)
            CALL(&them, deregister_one, &twin);
        else
            deregister_one(&us, &twin);
        pthread_join(thread, NULL);
        assert_ends(read, TL_OK);
        uint8_t *theirs = pool_pattern(&them.node.main);
        assert_same_bytes(us.main.bytes, theirs + GUARD, MIB);
        free(theirs);
        start_over();
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_transfer_after_a_stream_takes_what_the_stream_wrote),
        CASE(transfers_after_one_stream_keep_their_order_and_hold_up_no_other),
        CASE(a_transfer_that_waits_for_a_stream_can_still_end),
        CASE(a_wrong_stream_is_refused),
        CASE(cancelling_and_deregistering_wait_for_a_kernel_that_was_launched),
        CASE(deregistering_is_busy_until_a_frozen_importer_thaws_or_dies),
        CASE(a_copy_that_ran_after_its_source_was_closed_does_not_count),
        CASE(blocks_named_by_address_outlive_one_of_two_regions_under_a_kernel),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
