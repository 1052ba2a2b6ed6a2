/* One-sided reads on one host: they need no thread of the owner's, and keep the contract. */
#include "support/fixture.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <towline/metrics.h>
#include <unistd.h>

#define SIZE (600 * KIB)
#define A_WHILE (50 * MILLISECOND)

/* Runs once, inside the next one-sided copy that this thread makes. */
static _Thread_local void (*in_next_copy)(void);

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
                         const struct iovec *remote, unsigned long remote_count,
                         unsigned long flags)
{
    void (*action)(void) = in_next_copy;
    in_next_copy = NULL;
    if (action)
        action();
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}

static void assert_has_read(void)
{
    uint8_t *theirs = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes, theirs + GUARD, SIZE);
    free(theirs);
    memset(us.main.bytes, 0, SIZE);
}

static void open_reader(const char *our_options, const char *their_options)
{
    open_pair(our_options, their_options, POOL_SIZE);
    uint8_t byte;
    struct iovec here = {&byte, 1}, there = {them.node.main.bytes, 1};
    if (process_vm_readv(them.pid, &here, 1, &there, 1, 0) < 0)
        skip_because("this system denies process_vm_readv");
}

/* The first read goes through the owner, which exposes the region. */
static tl_transfer *read_once(const char *their_options)
{
    open_reader("cma=on", their_options);
    tl_transfer *read = main_transfer(READ, 0, SIZE);
    assert_ok(run(read));
    assert_has_read();
    return read;
}

TEST(a_read_needs_no_thread_of_the_owner)
{
    tl_transfer *read = read_once("cma=auto");
    child_freeze(&them);
    assert_ok(run(read));
    assert_has_read();
    assert_guards_untouched(&us.main);
    child_thaw(&them);
}

static void assert_needs_the_owner(tl_transfer *read)
{
    child_freeze(&them);
    assert_ok(tl_transfer_post(read));
    assert_status(tl_transfer_wait(read, A_WHILE), TL_PENDING);
    child_thaw(&them);
    assert_ends(read, TL_OK);
    assert_has_read();
}

TEST(an_owner_may_decline)
{
    assert_needs_the_owner(read_once("cma=off"));
}

/* The forked process lives for as long as its parent does. */
static void fork_and_stay(struct node *node, void *argument)
{
    int ends[2];
    require(pipe(ends) == 0);
    if (fork() == 0)
        _exit(close(ends[1]) || read(ends[0], ends, 1));
}

static void drop_last_pages(struct node *node, void *argument)
{
    uintptr_t middle = (node->main.address + POOL_SIZE / 2) & ~(uintptr_t)(64 * KIB - 1);
    require(madvise((void *)middle, POOL_SIZE / 4, MADV_DONTNEED) == 0);
}

/* Reading one-sidedly would make the owner copy shared pages, and would wait for missing ones. */
TEST(pages_that_are_shared_with_a_fork_or_not_in_memory_go_through_the_owner)
{
    tl_transfer *read = read_once("cma=auto");
    DO(&them, fork_and_stay);
    assert_needs_the_owner(read);
    child_fn *const changes[] = {fork_and_stay, drop_last_pages};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        start_over();
        open_pair("cma=on", "cma=auto", POOL_SIZE);
        DO(&them, changes[i]);
        assert_ok(run(read = main_transfer(READ, 0, SIZE)));
        assert_needs_the_owner(read);
    }
}

TEST(no_read_succeeds_after_a_deregistration_a_close_or_a_death)
{
    child_fn *const endings[] = {deregister_main, close_node, NULL};
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        tl_transfer *read = read_once("cma=auto");
        if (endings[i])
            DO(&them, endings[i]);
        else
            child_kill(&them);
        tl_status status = run(read);
        require(i ? status < 0 : status == TL_ERR_STALE);
        start_over();
    }
}

enum { FDS = 256 };
static bool was_socket[FDS], was_replaced;
static tl_transfer *bulk_read;

/* By name, since the descriptor is the library's, which may close it at any moment. */
static bool is_socket(int fd)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    struct stat file;
    return !stat(path, &file) && S_ISSOCK(file.st_mode);
}

/* A stream that is lost with requests on it, which the frozen owner leaves there, makes the session
 * replace every lane. Lane 0 is held up here, so the bulk read moves only after that. */
static void lose_streams(void)
{
    for (int fd = 0; fd < FDS; fd++) {
        if (is_socket(fd) && !was_socket[fd])
            shutdown(fd, SHUT_RDWR);
    }
    pause_for(A_WHILE);
    child_thaw(&them);
    /* No assertion, which would jump out of the library. */
    for (int64_t end = clock_now() + PATIENCE; !was_replaced && clock_now() < end;) {
        pause_for(MILLISECOND);
        was_replaced = transfer_info(bulk_read).bytes_done;
    }
}

/* The action runs only inside the post: a caller that waits keeps the progress thread from seeing
 * the loss. False if that thread made the copy instead. */
static bool read_while_losing_streams(tl_transfer *read)
{
    in_next_copy = lose_streams;
    tl_status status = tl_transfer_post(read);
    bool has_run = !in_next_copy;
    in_next_copy = NULL;
    assert_ok(status);
    assert_ends(read, TL_OK);
    return has_run;
}

TEST(a_read_ends_though_its_lane_is_replaced_in_mid_copy)
{
    open_reader("cma=on streams=2", "cma=auto");
    /* Small, so that it stays on lane 0. The main pool is never exposed. */
    tl_transfer *read = keep_transfer(
        transfer_between(peer, region_named(peer, "spare"), 0, self, us.spare.id, 0, KIB));
    assert_ok(run(read));
    for (int fd = 0; fd < FDS; fd++)
        was_socket[fd] = is_socket(fd);
    tl_transfer *write = endless_transfer(WRITE);
    post_until_moving(write);
    assert_eventually(transfer_info(write).bytes_done > 64 * MIB); /* by now, on both streams */
    tl_transfer_cancel(write);
    assert_ok(run(main_transfer(WRITE, 0, POOL_SIZE)));
    child_freeze(&them);
    assert_ok(tl_transfer_post(bulk_read = endless_transfer(READ)));
    assert_status(tl_transfer_wait(bulk_read, A_WHILE), TL_PENDING);
    assert_eventually(read_while_losing_streams(read));
    require(was_replaced);
    uint8_t *theirs = pool_pattern(&them.node.spare);
    assert_same_bytes(us.spare.bytes, theirs + GUARD, KIB);
    free(theirs);
}

static void count_served_bytes(struct node *node, void *result)
{
    tl_traffic traffic;
    size_t count;
    assert_ok(tl_metrics_traffic(node->agent, &traffic, sizeof traffic, 1, &count));
    require(count == 1 && !strcmp(traffic.operation, "served_read"));
    *(uint64_t *)result = traffic.bytes;
}

TEST(the_owner_counts_them)
{
    tl_transfer *read = read_once("cma=auto");
    assert_ok(run(read));
    assert_ok(run(read));
    uint64_t bytes;
    assert_eventually((CALL(&them, count_served_bytes, &bytes), bytes == 3 * SIZE));
}

static void read_in_a_sandbox(struct node *node, void *metadata)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog program = {COUNT_OF(filter), filter};
    /* An emulator has no seccomp, and no process_vm_readv either. */
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program);
    require(process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) < 0);
    const struct blob *blob = metadata;
    tl_peer *owner;
    assert_ok(tl_peer_add(node->agent, blob->bytes, blob->size, &owner));
    for (int round = 0; round < 3; round++)
        assert_works(node, owner);
    tl_peer_release(owner);
}

TEST(a_sandbox_that_denies_the_call_costs_only_speed)
{
    open_pair("cma=auto", "cma=on", POOL_SIZE);
    struct blob metadata = agent_metadata(us.agent);
    CALL(&them, read_in_a_sandbox, &metadata);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_read_needs_no_thread_of_the_owner),
        CASE(an_owner_may_decline),
        CASE(pages_that_are_shared_with_a_fork_or_not_in_memory_go_through_the_owner),
        CASE(no_read_succeeds_after_a_deregistration_a_close_or_a_death),
        CASE(a_read_ends_though_its_lane_is_replaced_in_mid_copy),
        CASE(the_owner_counts_them),
        CASE(a_sandbox_that_denies_the_call_costs_only_speed),
    };
    return RUN_SUITE(tests, "shm");
}
