#include "support/child.h"

#include "support/fixture.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHILD_FLAG "--child"
#define CHANNEL STDIN_FILENO

struct request {
    uintptr_t function; /* from serve_if_child(), because each process has its own load address */
    uint64_t seed;
    size_t size;
};

static bool receive_all(int fd, void *into, size_t size)
{
    for (ssize_t got; size; size -= (size_t)got, into = (char *)into + got) {
        if ((got = recv(fd, into, size, 0)) <= 0)
            return false;
    }
    return true;
}

static void send_all(int fd, const void *from, size_t size)
{
    for (ssize_t sent; size; size -= (size_t)sent, from = (const char *)from + sent)
        require((sent = send(fd, from, size, MSG_NOSIGNAL)) > 0);
}

/* The order of a peer's writes and this thread's accesses runs through another process, where
 * ThreadSanitizer cannot see it. Passing through the agent's lock shows it. */
static void synchronize(const struct node *node)
{
    tl_agent_info ignored;
    if (node->agent)
        tl_agent_describe(node->agent, &ignored, sizeof ignored);
}

void serve_if_child(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], CHILD_FLAG) != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);    /* a frozen child would never see its channel close */
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* makes cmocka print why an assertion failed */
    struct node node = {0};
    struct request request;
    while (receive_all(CHANNEL, &request, sizeof request)) {
        void *argument = allocate(request.size);
        require(receive_all(CHANNEL, argument, request.size));
        random_seed(request.seed);
        synchronize(&node);
        ((child_fn *)((uintptr_t)serve_if_child + request.function))(&node, argument);
        synchronize(&node);
        send_all(CHANNEL, &node, sizeof node);
        send_all(CHANNEL, argument, request.size);
        free(argument);
    }
    release_handles();
    node_close(&node);
    exit(0);
}

void child_spawn(struct child *child, const char *const *wrapper)
{
    char program[PATH_MAX] = "";
    require(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    const char *words[16] = {0};
    size_t count = 0;
    for (; wrapper && wrapper[count]; count++)
        words[count] = wrapper[count];
    words[count++] = program;
    words[count] = CHILD_FLAG;

    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    struct timeval limit = {.tv_sec = 2 * PATIENCE / SECOND};
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], CHANNEL);
    *child = (struct child){.channel = ends[0]};
    require(!posix_spawnp(&child->pid, words[0], &actions, NULL, (char *const *)words, environ));
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
}

void child_begin(struct child *child, child_fn *function, const void *argument, size_t size)
{
    struct request request = {(uintptr_t)function - (uintptr_t)serve_if_child, random_next(), size};
    send_all(child->channel, &request, sizeof request);
    send_all(child->channel, argument, size);
}

void child_finish(struct child *child, void *argument, size_t size)
{
    if (!receive_all(child->channel, &child->node, sizeof child->node) ||
        !receive_all(child->channel, argument, size))
        fail_at(HERE, "child '%s' died or hung", child->node.config.name);
}

void child_call(struct child *child, child_fn *function, void *argument, size_t size)
{
    child_begin(child, function, argument, size);
    child_finish(child, argument, size);
}

void child_freeze(struct child *child)
{
    int status;
    require(child->pid && kill(child->pid, SIGSTOP) == 0);
    require(waitpid(child->pid, &status, WUNTRACED) == child->pid && WIFSTOPPED(status));
}

void child_thaw(struct child *child)
{
    require(child->pid && kill(child->pid, SIGCONT) == 0);
}

static int reap(struct child *child, int signal)
{
    int status = 0;
    if (child->pid) {
        kill(child->pid, signal);
        close(child->channel);
        waitpid(child->pid, &status, 0);
        child->pid = 0;
    }
    return status;
}

void child_kill(struct child *child)
{
    int status = reap(child, SIGKILL);
    require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

bool child_end(struct child *child)
{
    return reap(child, SIGCONT) == 0;
}

static void open_node(struct node *node, void *config)
{
    node_open(node, config);
}

void child_open(struct child *child, const struct config *config)
{
    struct config copy = *config;
    CALL(child, open_node, &copy);
}

static void get_metadata(struct node *node, void *blob)
{
    *(struct blob *)blob = agent_metadata(node->agent);
}

struct blob child_metadata(struct child *child)
{
    struct blob blob = {0};
    CALL(child, get_metadata, &blob);
    return blob;
}

static void get_info(struct node *node, void *info)
{
    *(tl_agent_info *)info = agent_info(node->agent);
}

tl_agent_info child_info(struct child *child)
{
    tl_agent_info info = {0};
    CALL(child, get_info, &info);
    return info;
}

static void get_port(struct node *node, void *port)
{
    *(uint16_t *)port = agent_port(node->agent);
}

uint16_t child_port(struct child *child)
{
    uint16_t port = 0;
    CALL(child, get_port, &port);
    return port;
}

static void compare_main(struct node *node, void *argument)
{
    (void)argument;
    static uint8_t expected[64 * KIB];
    for (size_t done = 0, total = node->main.size + 2 * GUARD; done < total;) {
        size_t size = MIN(sizeof expected, total - done);
        require(receive_all(CHANNEL, expected, size));
        assert_same_bytes(node->main.bytes - GUARD + done, expected, size);
        done += size;
    }
}

void assert_child_holds(struct child *child, const uint8_t *expected)
{
    child_begin(child, compare_main, NULL, 0);
    send_all(child->channel, expected, child->node.main.size + 2 * GUARD);
    child_finish(child, NULL, 0);
}

struct expected_notification {
    char sender[32], message[64];
};

static void take_expected(struct node *node, void *argument)
{
    const struct expected_notification *expected = argument;
    assert_notified(node->agent, expected->sender, expected->message);
}

void assert_child_notified(struct child *child, const char *sender, const char *message)
{
    struct expected_notification expected = {"", ""};
    snprintf(expected.sender, sizeof expected.sender, "%s", sender);
    snprintf(expected.message, sizeof expected.message, "%s", message);
    CALL(child, take_expected, &expected);
}

void close_node(struct node *node, void *argument)
{
    (void)argument;
    node_close(node);
}

void deregister_main(struct node *node, void *argument)
{
    (void)argument;
    tl_status status = tl_deregister(node->agent, node->main.id);
    /* Under a sanitizer, a peer's stand-in can take longer over its copies than an owner waits. */
    if (status == TL_ERR_BUSY && IS_SANITIZED)
        assert_eventually(tl_deregister(node->agent, node->main.id) != TL_ERR_BUSY);
    else
        assert_ok(status);
}

void refill_main(struct node *node, void *argument)
{
    (void)argument;
    pool_fill(&node->main, random_next());
}

void check_main_untouched(struct node *node, void *argument)
{
    (void)argument;
    assert_pool_untouched(&node->main);
}

void check_guards(struct node *node, void *argument)
{
    (void)argument;
    assert_guards_untouched(&node->main);
}
