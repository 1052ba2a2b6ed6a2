/* Whatever blocks one of the agent's threads, the others can still call in. */
#include "support/fixture.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define LOST_WRITES 3000

static sem_t released;
static atomic_int blocked, lines_heard;
static char *page;

static void block(void)
{
    blocked++;
    TEMP_FAILURE_RETRY(sem_wait(&released));
    sem_post(&released);
}

static void start_blocking(void)
{
    blocked = 0;
    sem_init(&released, 0, 0);
}

static void assert_calls_return(void)
{
    tl_region_id id;
    assert_eventually(blocked);
    assert_ok(pool_register(us.agent, &us.spare, 0, 100, 0, NULL, &id));
    assert_ok(tl_deregister(us.agent, id));
    assert_ok(run(keep_transfer(transfer_between(self, us.main.id, 0, self, us.spare.id, 0, 100))));
}

static void hear_line(void *heard, tl_log_level level, const char *agent, const char *message)
{
    block();
    require(level == TL_LOG_WARN && !strcmp(agent, "us"));
    assert_contains(message, "the write to 'them' failed");
    agent_info(us.agent);
    ++*(atomic_int *)heard;
}

TEST(a_log_that_nobody_reads_holds_up_nothing_and_loses_no_line)
{
    open_pair("log=warn", "", 4 * KIB);
    assert_works(&us, peer);
    start_blocking();
    tl_log_set_callback(hear_line, &lines_heard, -1);
    child_freeze(&them);
    for (int i = 0; i < LOST_WRITES; i++) {
        tl_transfer *write = transfer_between(self, us.main.id, 0, peer, them.node.main.id, 0, 8);
        assert_ok(tl_transfer_post(write));
        tl_transfer_detach(write);
    }
    child_kill(&them);
    assert_eventually(agent_info(us.agent).live_transfers == 0);
    assert_calls_return();
    assert_status(tl_log_flush(0), TL_PENDING);
    sem_post(&released);
    assert_ok(tl_log_flush(PATIENCE));
    tl_log_set_callback(NULL, NULL, -1);
    assert_int_equal(lines_heard, LOST_WRITES);
}

/* As a page on a hung disk would, it holds whichever thread touches it. */
static void hold_faulting_thread(int signal)
{
    (void)signal;
    block();
    mprotect(page, (size_t)getpagesize(), PROT_READ | PROT_WRITE);
}

struct request {
    struct blob metadata;
    enum direction direction;
};

static void touch_page(struct node *node, void *argument)
{
    const struct request *request = argument;
    tl_peer *own = tl_agent_self(node->agent), *owner;
    assert_ok(tl_peer_add(node->agent, request->metadata.bytes, request->metadata.size, &owner));
    tl_region_id id = region_named(owner, "page");
    tl_transfer *transfer = request->direction == READ
                                ? transfer_between(owner, id, 0, own, node->main.id, 0, 8)
                                : transfer_between(own, node->main.id, 0, owner, id, 0, 8);
    assert_ok(run(transfer));
    tl_transfer_release(transfer);
    tl_peer_release(owner);
}

TEST(a_page_fault_that_takes_for_ever_holds_up_no_call)
{
    skip_if_mappings_are_unlisted();
    open_pair("", "", 4 * KIB);
    size_t size = (size_t)getpagesize();
    page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tl_region_id id;
    assert_ok(tl_register(us.agent, page, size, 0, "page", &id));
    struct sigaction before;
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = hold_faulting_thread}, &before);
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        start_blocking();
        require(!mprotect(page, size, PROT_NONE));
        struct request request = {agent_metadata(us.agent), direction};
        child_begin(&them, touch_page, &request, sizeof request);
        assert_calls_return();
        sem_post(&released);
        child_finish(&them, &request, sizeof request);
    }
    sigaction(SIGSEGV, &before, NULL);
    assert_ok(tl_deregister(us.agent, id));
    munmap(page, size);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_log_that_nobody_reads_holds_up_nothing_and_loses_no_line),
        CASE(a_page_fault_that_takes_for_ever_holds_up_no_call),
    };
    return RUN_SUITE(tests, NULL);
}
