/* An executor that is added from outside the library, as docs/architecture.md describes. */
#include "agent/service.h"
#include "transfer/executor.h"

#include "support/fixture.h"

#define FILLED_SIZE 1000

/* Takes READs of one size, and fills their destination with 'x' instead of reading. */
static struct filler {
    struct executor executor;
    enum { FILL, FALL_BACK, HOLD } mood;
    tl_transfer *queue;
    struct task task;
    struct access access;
    unsigned cancels;
} filler;

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    return transfer->kind == TRANSFER_READ && transfer->info.bytes == FILLED_SIZE;
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    require(!(*EXECUTOR_STATE(transfer, int))++);
    transfer_enqueue(transfer, &filler.queue, transfer->info.bytes);
    task_wake(&filler.task);
    return &filler.task;
}

static bool fill(struct task *task, bool brief)
{
    tl_transfer *transfer = filler.queue;
    struct access *access = &filler.access;
    if (!transfer || filler.mood == HOLD)
        return false;
    uint64_t bytes = transfer_split(transfer, FILLED_SIZE);
    transfer->info.transport = "filler";
    task->woken = true; /* for whatever else is queued */
    if (!transfer_open_next(transfer, access, ACCESS_WRITE, transfer->local,
                            &transfer->local_cursor, bytes))
        return true;
    access_enter(access);
    context_unlock(agent_context(us.agent));
    memset(access->vector.next->iov_base, 'x', bytes);
    context_lock(agent_context(us.agent));
    access_leave(access);
    access_close(access);
    if (!access->refusal && filler.mood == FALL_BACK)
        transfer_fall_back(transfer);
    else if (!access->refusal)
        transfer_advance(transfer, bytes);
    return true;
}

static void cancel(struct executor *executor, tl_transfer *transfer)
{
    require(*EXECUTOR_STATE(transfer, int) == 1);
    filler.cancels++;
}

static tl_transfer *set_up(int mood)
{
    static const struct executor_ops ops = {accepts, submit, cancel};
    static const struct task_ops task_ops = {fill};
    open_pair("", "", 4 * KIB);
    filler =
        (struct filler){{&ops}, mood, .task = {&task_ops, agent_context(us.agent)->progress.loops}};
    agent_add_executor(us.agent, &filler.executor);
    return main_transfer(READ, 0, FILLED_SIZE);
}

TEST(it_gets_what_it_accepts_and_the_rest_of_a_transfers_life_comes_free)
{
    tl_transfer *read = set_up(FILL);
    assert_ok(tl_transfer_set_notification(read, "filled", 6));
    for (unsigned post = 1; post <= 2; post++) {
        assert_ok(run(read));
        assert_string_equal(transfer_info(read).transport, "filler");
        assert_child_notified(&them, "us", "filled");
        assert_int_equal(filler.cancels, post);
    }
    require(us.main.bytes[0] == 'x' && us.main.bytes[FILLED_SIZE - 1] == 'x');
    assert_string_equal(assert_works(&us, peer), "shm");
}

TEST(a_fallback_goes_to_the_next_executor)
{
    tl_transfer *read = set_up(FALL_BACK);
    assert_ok(run(read));
    assert_string_equal(transfer_info(read).transport, "shm");
    assert_int_equal(filler.cancels, 1);
    uint8_t *theirs = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes, theirs + GUARD, FILLED_SIZE);
    free(theirs);
}

TEST(a_deadline_ends_what_it_holds)
{
    tl_transfer *read = set_up(HOLD);
    assert_ok(tl_transfer_set_deadline(read, MILLISECOND));
    assert_status(run(read), TL_ERR_DEADLINE);
    assert_int_equal(filler.cancels, 1);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(it_gets_what_it_accepts_and_the_rest_of_a_transfers_life_comes_free),
        CASE(a_fallback_goes_to_the_next_executor),
        CASE(a_deadline_ends_what_it_holds),
    };
    return RUN_SUITE(tests, "shm");
}
