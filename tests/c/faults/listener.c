/* Metadata by address. namespaces.c has the cases with other users and networks. */
#include "discovery/listener/peercred.h"
#include "platform/fd.h"
#include "support/address.h"
#include "support/fixture.h"

#include <pthread.h>
#include <unistd.h>

#define LOOPBACK "127.0.0.1"
#define CROWD 300 /* more than a listener keeps */

static struct address open_listening_pair(const char *our_options, const char *their_options)
{
    open_us(our_options, POOL_SIZE);
    open_child(&them, "them", their_options, POOL_SIZE);
    return address_of(LOOPBACK, child_listen(&them, ""));
}

static union ip_address resolved(struct address address)
{
    union ip_address result;
    size_t count;
    assert_ok(address_resolve(address.text, 0, &result, 1, &count));
    return result;
}

static int connect_to(const void *address, socklen_t size)
{
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && connect(fd, address, size) == 0);
    return fd;
}

static int connect_and_be_greeted(struct address address, uint8_t greeting[GREETING_SIZE])
{
    union ip_address target = resolved(address);
    int fd = connect_to(&target, address_size(&target));
    require(recv(fd, greeting, GREETING_SIZE, MSG_WAITALL) == GREETING_SIZE);
    return fd;
}

/* Where requests are read: the port if there is a secret, and otherwise the Unix socket. */
static int connect_raw(struct address address)
{
    uint8_t bytes[GREETING_SIZE];
    struct greeting greeting;
    int fd = connect_and_be_greeted(address, bytes);
    assert_ok(greeting_decode(bytes, sizeof bytes, &greeting));
    if (greeting.has_secret)
        return fd;
    close(fd);
    struct sockaddr_un unix_socket;
    socklen_t size = unix_socket_address(greeting.unix_socket, &unix_socket);
    return connect_to(&unix_socket, size);
}

/* Returns how many bytes came first. */
static size_t assert_hung_up_on(int fd)
{
    char ignored[256];
    size_t total = 0;
    for (ssize_t got = 1; got > 0; total += (size_t)MAX(got, 0)) {
        require(is_readable(fd, PATIENCE));
        got = recv(fd, ignored, sizeof ignored, 0);
    }
    close(fd);
    return total;
}

/* A port that is ours, and refuses connections unless it is made to listen. */
static struct address reserve_port(int *fd)
{
    union ip_address address = resolved(address_of(LOOPBACK, 0));
    socklen_t size = address_size(&address);
    require((*fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) >= 0);
    require(!setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    require(!bind(*fd, &address.any, size) && !getsockname(*fd, &address.any, &size));
    return address_of(LOOPBACK, address_port(&address));
}

static void meet_at_each(const char *options, const char *const (*cases)[2], size_t count)
{
    open_us(options, POOL_SIZE);
    child_spawn(&them, NULL);
    for (size_t i = 0; i < count; i++) {
        struct config config = config_for("them", options, POOL_SIZE);
        child_open(&them, &config);
        assert_meets(&us, &them, address_of(cases[i][1], child_listen(&them, cases[i][0])));
        DO(&them, close_node);
    }
}

TEST(agents_meet_over_ipv4)
{
    static const char *const cases[][2] = {{"", LOOPBACK},
                                           {" :0\r\n", "localhost"},
                                           {"localhost", LOOPBACK},
                                           {"127.0.0.2:0", "127.0.0.2"}};
    meet_at_each("", cases, COUNT_OF(cases));
}

TEST(agents_meet_over_ipv6)
{
    static const char *const cases[][2] = {{"", "[::1]"}, {"[::1]:0", "[::1]"}, {"::1", "[::1]"}};
    int probe = address_listen(&(struct sockaddr_in6){AF_INET6, .sin6_addr = in6addr_loopback},
                               sizeof(struct sockaddr_in6), SOCK_STREAM);
    if (probe < 0)
        skip_because("loopback has no IPv6 address");
    fd_close(&probe);
    meet_at_each("", cases, COUNT_OF(cases));
}

TEST(agents_with_one_secret_meet)
{
    need_tls();
    assert_meets(&us, &them, open_listening_pair(SECRET, SECRET "\r\n"));
}

TEST(secrets_that_differ_are_refused)
{
    static const char *const cases[][3] = {
        {SECRET, SECRET "!", "do not have the same secret"},
        {SECRET, "", "the listener has none; set TOWLINE_SECRET"},
        {"", SECRET, "this agent has none; set TOWLINE_SECRET"}};
    need_tls();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct address address = open_listening_pair(cases[i][0], cases[i][1]);
        assert_refused(us.agent, address, TL_ERR_DENIED, cases[i][2]);
        assert_int_equal(agent_info(us.agent).peers + child_info(&them).peers, 0);
        DO(&them, check_main_untouched);
        start_over();
    }
}

TEST(a_secret_that_cannot_be_used_stops_the_agent)
{
    tl_agent *agent;
    assert_fails(agent_create("us", "secret=hunter2", &agent), TL_ERR_INVALID, "at least 16");
    require(!strstr(tl_last_error(), "hunter2"));
    setenv("TOWLINE_PLUGIN_DIR", "/nowhere", 1);
    tl_status status = agent_create("us", SECRET, &agent);
    unsetenv("TOWLINE_PLUGIN_DIR");
    assert_fails(status, TL_ERR_UNSUPPORTED, "/nowhere/towline-tls.so: cannot open");
    require(!strstr(tl_last_error(), "horse"));
}

TEST(bad_addresses_are_named)
{
    static const char *const cases[][2] = {{"8888", "write host:port"},
                                           {LOOPBACK ":70000", "port in"},
                                           {"[::1", "[IPv6]:port"},
                                           {":http", "':http'"}};
    open_us("", POOL_SIZE);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(tl_agent_listen(us.agent, cases[i][0], NULL), TL_ERR_INVALID, cases[i][1]);
        assert_fails(tl_agent_announce(us.agent, cases[i][0], PATIENTLY), TL_ERR_INVALID,
                     cases[i][1]);
    }
    assert_refused(us.agent, (struct address){"::1"}, TL_ERR_INVALID, "has no port");
}

TEST(an_occupied_port_is_reported_and_closing_frees_it)
{
    struct address address = open_listening_pair("", "");
    const char *const forms[] = {address.text, strchr(address.text, ':')};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        assert_fails(tl_agent_listen(us.agent, forms[i], NULL), TL_ERR_SYSTEM, "already in use");
        assert_contains(tl_last_error(), address.text);
    }
    assert_meets(&us, &them, address);
    DO(&them, close_node);
    assert_ok(tl_agent_listen(us.agent, address.text, NULL));
    assert_fails(tl_agent_listen(us.agent, NULL, NULL), TL_ERR_INVALID, "already");
}

struct late_start {
    struct address address;
    int checks;
};

static int listen_at_the_fifth_check(void *argument)
{
    struct late_start *late = argument;
    if (++late->checks == 5)
        child_listen(&them, late->address.text);
    return 0;
}

TEST(a_listener_may_start_late)
{
    open_us("", POOL_SIZE);
    open_child(&them, "them", "", POOL_SIZE);
    int reserved;
    struct late_start late = {reserve_port(&reserved)};
    tl_peer *fetched;
    assert_fails(
        tl_peer_fetch(us.agent, late.address.text, &(tl_patience){50 * MILLISECOND}, &fetched),
        TL_ERR_UNREACHABLE, "Connection refused");
    tl_patience patience = {PATIENCE, listen_at_the_fifth_check, &late};
    assert_ok(tl_peer_fetch(us.agent, late.address.text, &patience, &fetched));
    tl_peer_release(fetched);
    close(reserved);
}

static int at_the_fifth_check(void *checks)
{
    return ++*(int *)checks == 5;
}

static void *close_us_soon(void *unused)
{
    pause_for(20 * MILLISECOND);
    tl_agent_close(us.agent);
    return unused;
}

TEST(an_interruption_or_closing_ends_a_call)
{
    struct address address = open_listening_pair("", "");
    child_freeze(&them);
    tl_patience patience = {TL_FOREVER, at_the_fifth_check, &(int){0}};
    assert_status(tl_agent_announce(us.agent, address.text, &patience), TL_ERR_CANCELLED);
    pthread_t closer;
    require(pthread_create(&closer, NULL, close_us_soon, NULL) == 0);
    tl_status status = tl_agent_announce(us.agent, address.text, &(tl_patience){TL_FOREVER});
    pthread_join(closer, NULL);
    assert_status(status, TL_ERR_CLOSED);
    assert_status(tl_agent_listen(us.agent, NULL, NULL), TL_ERR_CLOSED);
}

TEST(only_the_current_incarnation_counts)
{
    struct address address = open_listening_pair("", "");
    tl_agent *successor;
    assert_ok(agent_create("us", "", &successor));
    assert_ok(tl_agent_announce(us.agent, address.text, PATIENTLY));
    assert_ok(tl_agent_announce_partial(successor, address.text, NULL, 0, PATIENTLY));
    assert_fails(tl_agent_announce(us.agent, address.text, PATIENTLY), TL_ERR_STALE, "restarted");
    assert_ok(tl_agent_withdraw(us.agent, address.text, PATIENTLY));
    assert_int_equal(child_info(&them).peers, 1);
    assert_ok(tl_agent_withdraw(successor, address.text, PATIENTLY));
    assert_int_equal(child_info(&them).peers, 0);
    tl_agent_release(successor);
}

struct impostor {
    int port;
    uint8_t greeting[GREETING_SIZE];
};

static void *greet_three_callers(void *argument)
{
    const struct impostor *impostor = argument;
    for (int i = 0; i < 3; i++) {
        int fd = accept4(impostor->port, NULL, NULL, SOCK_CLOEXEC);
        require(send(fd, impostor->greeting, GREETING_SIZE, MSG_NOSIGNAL) == GREETING_SIZE);
        require(assert_hung_up_on(fd) == 0);
    }
    return NULL;
}

static void assert_impostor_fails(struct impostor *impostor, tl_status status, const char *words)
{
    struct address address = reserve_port(&impostor->port);
    pthread_t thread;
    require(listen(impostor->port, 8) == 0);
    require(pthread_create(&thread, NULL, greet_three_callers, impostor) == 0);
    assert_refused(us.agent, address, status, words);
    pthread_join(thread, NULL);
    close(impostor->port);
}

TEST(another_program_is_sent_nothing)
{
    open_us("stall_timeout=100ms", POOL_SIZE);
    /* Like NIXL's listener, the port for transfers waits for the caller to speak. */
    assert_refused(us.agent, address_of(LOOPBACK, agent_port(us.agent)), TL_ERR_UNREACHABLE,
                   "NIXL");
    start_over();
    open_us("", POOL_SIZE);
    static struct impostor impostor = {.greeting = "SSH-2.0-mock\r\n"};
    assert_impostor_fails(&impostor, TL_ERR_PROTOCOL, "another program");
}

TEST(a_relayed_greeting_leads_nowhere)
{
    static struct impostor impostor;
    close(connect_and_be_greeted(open_listening_pair("", ""), impostor.greeting));
    assert_impostor_fails(&impostor, TL_ERR_DENIED, "relayed");
    assert_int_equal(agent_info(us.agent).peers + child_info(&them).peers, 0);
}

static void send_garbage(struct address address)
{
    for (int round = 0; round < 100; round++) {
        uint8_t garbage[600];
        fill_pattern(garbage, sizeof garbage, random_next());
        if (round % 3 == 1)
            memcpy(garbage, (uint8_t[]){22, 3, 1, 2, 0, 1, 0, 1, 252, 3, 3},
                   11); /* as TLS begins */
        if (round % 3 == 2)
            message_header_encode(garbage,
                                  &(struct message_header){random_below(5), random_below(600)});
        int fd = connect_raw(address);
        send(fd, garbage, 1 + random_below(sizeof garbage), MSG_NOSIGNAL);
        if (round % 2) {
            close(fd); /* so that the listener writes to a closed socket */
        } else {
            shutdown(fd, SHUT_WR);
            assert_hung_up_on(fd);
        }
    }
}

static void survive_bad_callers(const char *options, size_t silent_count)
{
    struct address address = open_listening_pair(options, options);
    int silent[CROWD];
    for (size_t i = 0; i < silent_count; i++)
        silent[i] = connect_raw(address);
    send_garbage(address);
    assert_meets(&us, &them, address);
    DO(&them, close_node);
    for (size_t i = 0; i < silent_count; i++)
        assert_hung_up_on(silent[i]);
}

TEST(bad_callers_at_the_unix_socket_hold_nobody_up)
{
    survive_bad_callers("", 20);
}

TEST(a_crowd_of_strangers_holds_nobody_up)
{
    need_tls();
    survive_bad_callers(SECRET, CROWD);
}

TEST(silent_callers_are_hung_up_on)
{
    assert_hung_up_on(connect_raw(open_listening_pair("", "stall_timeout=50ms")));
    start_over();
    need_tls();
    assert_hung_up_on(connect_raw(open_listening_pair("", SECRET " stall_timeout=50ms")));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(agents_meet_over_ipv4),
        CASE(agents_meet_over_ipv6),
        CASE(agents_with_one_secret_meet),
        CASE(secrets_that_differ_are_refused),
        CASE(a_secret_that_cannot_be_used_stops_the_agent),
        CASE(bad_addresses_are_named),
        CASE(an_occupied_port_is_reported_and_closing_frees_it),
        CASE(a_listener_may_start_late),
        CASE(an_interruption_or_closing_ends_a_call),
        CASE(only_the_current_incarnation_counts),
        CASE(another_program_is_sent_nothing),
        CASE(a_relayed_greeting_leads_nowhere),
        CASE(bad_callers_at_the_unix_socket_hold_nobody_up),
        CASE(a_crowd_of_strangers_holds_nobody_up),
        CASE(silent_callers_are_hung_up_on),
    };
    return RUN_SUITE(tests, "shm");
}
