/* With `encrypt`, nothing crosses TCP in the clear, and whatever is wrong fails closed. */
#include "support/fixture.h"
#include "support/forge.h"
#include "support/raw_link.h"

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#define SECRET "secret=correct-horse-battery-staple"
#define ENCRYPTED "encrypt=on " SECRET
#define MAX_SOCKETS 16

/* A relay that records what passes, and can change one byte on its way to the target. */
static struct {
    int listener;
    pthread_t thread;
    uint8_t *recording;
    atomic_size_t recorded, damage_from;
    atomic_bool is_stopping;
} tap;

static bool pass_on(int from, int to, bool is_to_target)
{
    uint8_t bytes[64 * KIB];
    ssize_t size = recv(from, bytes, sizeof bytes, 0);
    if (size <= 0)
        return false;
    require(tap.recorded + (size_t)size <= 8 * POOL_SIZE);
    memcpy(tap.recording + tap.recorded, bytes, (size_t)size);
    tap.recorded += (size_t)size;
    if (is_to_target && tap.damage_from && tap.recorded > tap.damage_from) {
        bytes[size / 2] ^= 1;
        tap.damage_from = 0;
    }
    return send(to, bytes, (size_t)size, MSG_NOSIGNAL) == size;
}

static void *relay(void *target)
{
    struct pollfd sockets[MAX_SOCKETS + 1] = {{tap.listener, POLLIN}};
    nfds_t count = 1;
    while (!tap.is_stopping) {
        poll(sockets, count, 10);
        for (nfds_t i = 1; i < count; i++) {
            struct pollfd *other = &sockets[i % 2 ? i + 1 : i - 1];
            if (sockets[i].revents && !pass_on(sockets[i].fd, other->fd, i % 2)) {
                shutdown(other->fd, SHUT_RDWR);
                sockets[i].events = 0;
            }
        }
        if (sockets->revents) {
            require(count < MAX_SOCKETS);
            sockets[count++] = (struct pollfd){accept(tap.listener, NULL, NULL), POLLIN};
            int onward = socket(AF_INET, SOCK_STREAM, 0);
            require(onward >= 0 && !connect(onward, target, sizeof(struct sockaddr_in)));
            sockets[count++] = (struct pollfd){onward, POLLIN};
        }
    }
    while (count)
        close(sockets[--count].fd);
    return NULL;
}

static void open_tapped_pair(const char *options)
{
    static struct sockaddr_in address;
    address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    tap.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(tap.listener >= 0 && !bind(tap.listener, (struct sockaddr *)&address, size) &&
            !listen(tap.listener, 8) &&
            !getsockname(tap.listener, (struct sockaddr *)&address, &size));
    char theirs[128];
    snprintf(theirs, sizeof theirs, "%s advertise=127.0.0.1:%u", options, ntohs(address.sin_port));
    open_pair(options, theirs, POOL_SIZE);
    address.sin_port = htons(child_port(&them));
    tap.recording = allocate(8 * POOL_SIZE);
    tap.recorded = tap.is_stopping = 0;
    require(!pthread_create(&tap.thread, NULL, relay, &address));
}

static void close_tap(void)
{
    tap.is_stopping = true;
    pthread_join(tap.thread, NULL);
}

static bool was_seen(const void *bytes, size_t size)
{
    return memmem(tap.recording, tap.recorded, bytes, size);
}

static void need_tls(void)
{
#ifndef HAS_TLS_PLUGIN
    skip_because("this build has no tls plugin");
#endif
}

TEST(no_data_token_key_or_notification_crosses_in_the_clear)
{
    need_tls();
    for (int encrypts = 0; encrypts < 2; encrypts++) {
        open_tapped_pair(encrypts ? ENCRYPTED : SECRET);
        assert_works(&us, peer);
        assert_child_not_notified();
        close_tap();
        struct identity identity = contact_in(child_metadata(&them)).identity;
        assert_int_equal(was_seen(us.spare.bytes + 1000, 16), !encrypts);
        assert_int_equal(was_seen(identity.client_token, TOKEN_SIZE), !encrypts);
        assert_int_equal(was_seen(identity.server_token, TOKEN_SIZE), !encrypts);
        assert_int_equal(was_seen(&them.node.spare.id, sizeof(tl_region_id)), !encrypts);
        assert_int_equal(was_seen("nothing before this", 19), !encrypts);
        free(tap.recording);
        start_over();
    }
}

TEST(a_changed_byte_costs_its_stream_and_never_lands)
{
    need_tls();
    open_tapped_pair(ENCRYPTED);
    uint8_t *same = pool_pattern(&them.node.main);
    memcpy(us.main.bytes, same + GUARD, POOL_SIZE);
    tap.damage_from = MIB;
    tl_status status = run(main_transfer(WRITE, 0, POOL_SIZE));
    /* If the target's alert is lost with the connection, the bytes are sent again. */
    if (!status)
        assert_contains(peer_info(peer).explanation, "a stream was lost");
    else
        assert_fails(status, TL_ERR_PROTOCOL, "the encrypted stream is damaged");
    assert_works(&us, peer);
    DO(&them, check_main_untouched);
    close_tap();
    free(tap.recording);
    free(same);
}

TEST(ends_that_disagree_are_refused_with_the_cause)
{
    static const struct {
        const char *ours, *theirs, *cause;
    } cases[] = {
        {ENCRYPTED, SECRET, "on here, and off at the peer"},
        {SECRET, ENCRYPTED, "on at the peer, and off here"},
        {ENCRYPTED, ENCRYPTED "s", "do not have the same secret"},
    };
    need_tls();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        open_pair(cases[i].ours, cases[i].theirs, 4 * KIB);
        assert_fails(run(main_transfer(WRITE, 0, 8)), TL_ERR_DENIED, cases[i].cause);
        DO(&them, check_main_untouched);
        start_over();
    }
    tl_agent *agent;
    assert_fails(agent_create("bare", "encrypt=yes", &agent), TL_ERR_INVALID, "TOWLINE_SECRET");
}

TEST(the_right_token_in_the_clear_is_turned_away)
{
    need_tls();
    open_pair(ENCRYPTED, ENCRYPTED, 4 * KIB);
    struct contact target = contact_in(child_metadata(&them));
    struct hello hello = {.attempt = 1, .name = "raw"};
    memcpy(hello.target, target.identity.incarnation, sizeof hello.target);
    memcpy(hello.client_token, target.identity.client_token, sizeof hello.client_token);
    uint8_t bytes[HELLO_SIZE];
    hello_encode(bytes, &hello);
    struct raw_link link = raw_connect(&target);
    require(send(link.socket, bytes, sizeof bytes, MSG_NOSIGNAL) == sizeof bytes);
    require(is_readable(link.socket, PATIENCE));
    require(recv(link.socket, bytes, WELCOME_SIZE, MSG_WAITALL) < WELCOME_SIZE);
    raw_close(&link);
    assert_works(&us, peer);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(no_data_token_key_or_notification_crosses_in_the_clear),
        CASE(a_changed_byte_costs_its_stream_and_never_lands),
        CASE(ends_that_disagree_are_refused_with_the_cause),
        CASE(the_right_token_in_the_clear_is_turned_away),
    };
    return RUN_SUITE(tests, "tcp");
}
