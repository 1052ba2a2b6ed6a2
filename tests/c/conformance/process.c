/* What an agent does to the process around it: forks, signals, wake-ups and leaks. */
#include "support/fixture.h"
#include "support/usage.h"

#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

TEST(small_writes_leave_nothing_behind)
{
    enum { BATCH = 250 };
    /* A post costs a system call over a socket, and a launch on a GPU, so those get fewer. */
    bool is_on_gpu = IS_ON_GPU(setup->ours) || IS_ON_GPU(setup->theirs);
    int period = strcmp(setup->transport, "shm") == 0 && !is_on_gpu ? 10 : 2;
    int usual = ROUNDS(100000, 4000) / (setup->rdma ? 16 : is_on_gpu ? 4 : 1);
    int count = LONG_ROUNDS(1000000 / period, usual);
    int warm_up = setup->rdma ? period : 0; /* rounds in which the libraries' pools grow */
    open_pair("", "", 4 * KIB);
    assert_works(&us, peer);
    assert_ok(run(main_transfer(WRITE, 0, 8))); /* a GPU keeps what it has mapped */
    struct usage ours = usage_of(NULL), theirs = usage_of(&them);
    for (int round = 0; round < warm_up + period * count / BATCH; round++) {
        tl_transfer *writes[BATCH];
        for (size_t i = 0; i < BATCH; i++) {
            writes[i] =
                transfer_between(self, us.main.id, 8 * i, peer, them.node.main.id, 8 * i, 8);
            assert_ok(tl_transfer_post(writes[i]));
        }
        /* One batch in each period runs to its end, and the rest are released in flight. */
        for (size_t i = 0; i < BATCH; i++) {
            if (round % period == 0)
                assert_ends(writes[i], TL_OK);
            tl_transfer_release(writes[i]);
        }
        if (round + 1 == warm_up)
            ours = usage_of(NULL), theirs = usage_of(&them);
    }
    assert_works(&us, peer);
    assert_back_at(NULL, ours);
    assert_back_at(&them, theirs);
}

TEST(agents_that_come_and_go_leave_nothing_behind)
{
    open_child(&them, "them", "", 2 * MIB);
    struct blob metadata = child_metadata(&them);
    struct usage ours = {0}, theirs = {0};
    for (int round = 0; round < AGENT_ROUNDS(20, 6); round++) {
        open_us("", 2 * MIB);
        assert_ok(tl_peer_add(us.agent, metadata.bytes, metadata.size, &peer));
        assert_works(&us, peer);
        tl_peer_release(peer);
        if (round == 0)
            theirs = usage_of(&them); /* with one initiator; it has started its threads by now */
        node_close(&us);
        if (round == 0)
            ours = usage_of(NULL);
    }
    assert_back_at(NULL, ours);
    assert_back_at(&them, theirs);
}

TEST(regions_that_come_and_go_leave_nothing_behind)
{
    open_pair("", "", 64 * KIB);
    assert_works(&us, peer);
    struct usage ours = usage_of(NULL), theirs = usage_of(&them);
    for (int round = 0; round < ROUNDS(1200, 200); round++) {
        struct pool pool;
        pool_map(&pool, 20000, setup->ours);
        assert_ok(pool_register(us.agent, &pool, 0, pool.size, 0, NULL, &pool.id));
        tl_transfer *write = transfer_between(self, pool.id, 0, peer, them.node.main.id, 0, 20000);
        assert_ok(run(write));
        tl_transfer_release(write);
        assert_ok(tl_deregister(us.agent, pool.id));
        pool_unmap(&pool);
    }
    assert_back_at(NULL, ours);
    assert_back_at(&them, theirs);
}

/* Of the library's threads in a process. One that is running never gives the same sum twice. */
static uint64_t activity_of(pid_t process)
{
    char path[320], line[512];
    snprintf(path, sizeof path, "/proc/%d/task", process);
    DIR *threads = opendir(path);
    require(threads);
    uint64_t activity = 0;
    for (struct dirent *thread; (thread = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/status", process, thread->d_name);
        FILE *status = fopen(path, "r");
        bool is_ours = status && fgets(line, sizeof line, status) && strstr(line, "\ttowline\n");
        while (is_ours && fgets(line, sizeof line, status)) {
            const char *switches = strstr(line, "ctxt_switches:");
            if (switches)
                activity += strtoull(switches + strlen("ctxt_switches:"), NULL, 10);
            if (strstr(line, "State:\tR"))
                activity += (uint64_t)clock_now();
        }
        if (status)
            fclose(status);
    }
    closedir(threads);
    return activity ?: (uint64_t)clock_now(); /* a thread has no name until it has first run */
}

static bool both_sleep_for_a_while(void)
{
    uint64_t before = activity_of(getpid()) + activity_of(them.pid);
    pause_for(250 * MILLISECOND);
    return activity_of(getpid()) + activity_of(them.pid) == before;
}

TEST(idle_agents_never_wake)
{
    connect_pair();
    assert_child_not_notified();
    assert_eventually(both_sleep_for_a_while()); /* timers of the last transfer ring once more */
    require(both_sleep_for_a_while());
    assert_works(&us, peer);
}

struct signal_state {
    uintptr_t handlers[NSIG];
    bool blocked[NSIG];
};

static void get_signal_state(struct node *node, void *argument)
{
    (void)node;
    struct signal_state *result = argument;
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        result->handlers[number] = (uintptr_t)action.sa_handler;
        result->blocked[number] = sigismember(&blocked, number) == 1;
    }
}

/* In the child, because cmocka installs handlers here. */
TEST(no_signal_is_handled_or_blocked)
{
    static struct signal_state before, after;
    child_spawn(&them, NULL);
    CALL(&them, get_signal_state, &before);
    struct config config = config_for("them", "", POOL_SIZE);
    child_open(&them, &config);
    open_us("", POOL_SIZE);
    peer = add_peer(child_metadata(&them));
    post_until_moving(endless_transfer(READ));
    tl_agent_close(us.agent); /* the child is sending, so this invites a SIGPIPE */
    CALL(&them, get_signal_state, &after);
    assert_same_bytes(&after, &before, sizeof before);
}

static void assert_exits_well(pid_t forked)
{
    int status;
    require(forked > 0 && waitpid(forked, &status, 0) == forked && status == 0);
}

/* Uses every inherited handle, and scribbles on the registered memory. */
static bool meddle(tl_transfer *live, tl_transfer *idle)
{
    tl_region_id region;
    tl_notification *taken;
    size_t count;
    bool refused = tl_transfer_post(idle) == TL_ERR_CLOSED &&
                   strstr(tl_last_error(), "parent process") &&
                   tl_transfer_wait(live, TL_FOREVER) == TL_ERR_CLOSED &&
                   tl_notify(peer, "from the fork", 13, NULL) == TL_ERR_CLOSED &&
                   tl_notification_take(us.agent, TL_FOREVER, &taken, 1, &count) == TL_ERR_CLOSED &&
                   tl_register(us.agent, &region, 1, 0, NULL, &region) == TL_ERR_CLOSED &&
                   tl_deregister(us.agent, us.main.id) == TL_ERR_CLOSED &&
                   tl_peer_remove(peer) == TL_ERR_CLOSED;
    if (!IS_ON_GPU(setup->ours))
        memset(us.main.bytes, 0, 4 * KIB);
    tl_transfer_release(live);
    tl_agent_release(us.agent);
    return refused;
}

TEST(a_forked_child_cannot_disturb_its_parent)
{
    connect_pair();
    tl_transfer *live = endless_transfer(WRITE), *idle = main_transfer(READ, 0, 8);
    post_until_moving(live);
    for (int round = 0; round < 3; round++) {
        pid_t forked = fork();
        if (forked == 0)
            _exit(meddle(live, idle) ? 0 : 1);
        assert_exits_well(forked);
    }
    uint64_t done = transfer_info(live).bytes_done;
    assert_eventually(transfer_info(live).bytes_done > done);
    tl_transfer_cancel(live);
    assert_ends(live, TL_ERR_CANCELLED);
    assert_pool_untouched(&us.main);
    assert_works(&us, peer);
    assert_child_not_notified();
}

TEST(releasing_an_inherited_handle_closes_no_descriptor)
{
    int number;
    open_us("", 4 * KIB);
    assert_ok(tl_notification_fd(us.agent, &number));
    tl_layout *last_handle;
    assert_ok(tl_layout_create(self, TL_BY_ADDRESS, NULL, 0, &last_handle));
    node_close(&us);
    pid_t forked = fork();
    if (forked == 0) {
        dup2(STDERR_FILENO, number); /* the number is free here, so any open() may get it */
        tl_layout_release(last_handle);
        _exit(close(number) ? 1 : 0);
    }
    tl_layout_release(last_handle);
    assert_exits_well(forked);
}

TEST(a_forked_child_can_make_an_agent_of_its_own)
{
    if (setup->rdma)
        skip_because("RDMA does not survive a fork; tests/c/rdma/choice.c checks what it says");
    if (IS_SANITIZED)
        skip_because("sanitizers cannot start threads after forking a process that has some");
    connect_pair();
    struct blob parent = agent_metadata(us.agent);
    pid_t forked = fork();
    if (forked == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1); /* or a failure would run the other tests here */
        struct config config = config_for("us", "", POOL_SIZE);
        if (IS_ON_GPU(config.placement))
            config.placement.memory = HOST; /* no driver survives a fork */
        node_open(&us, &config);
        _exit(strcmp(assert_works(&us, add_peer(parent)), setup->transport) == 0 ? 0 : 1);
    }
    assert_exits_well(forked);
    assert_works(&us, peer);
}

/* The fork lives until the test closes its channel to the child. */
static void fork_and_linger(struct node *node, void *argument)
{
    (void)node;
    (void)argument;
    pid_t forked = fork();
    require(forked >= 0);
    if (forked == 0) {
        poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLRDHUP}, 1, -1);
        _exit(0);
    }
}

TEST(a_forked_child_does_not_hide_its_parents_death)
{
    connect_pair();
    tl_transfer *read = endless_transfer(READ);
    post_until_moving(read);
    DO(&them, fork_and_linger);
    require(kill(them.pid, SIGKILL) == 0);
    assert_ends(read, TL_ERR_DISCONNECTED);
    assert_eventually(run(read) == TL_ERR_UNREACHABLE);
    child_kill(&them);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(small_writes_leave_nothing_behind),
        CASE(agents_that_come_and_go_leave_nothing_behind),
        CASE(regions_that_come_and_go_leave_nothing_behind),
        CASE(idle_agents_never_wake),
        CASE(no_signal_is_handled_or_blocked),
        CASE(a_forked_child_cannot_disturb_its_parent),
        CASE(releasing_an_inherited_handle_closes_no_descriptor),
        CASE(a_forked_child_can_make_an_agent_of_its_own),
        CASE(a_forked_child_does_not_hide_its_parents_death),
    };
    return RUN_SUITE(tests, NULL);
}
