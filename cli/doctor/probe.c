#include "doctor/probe.h"

#include "doctor/doctor.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/vector.h"
#include "transport/tcp/socket.h"
#include "wire/frames.h"

#include <poll.h>

#define TIMESTAMPS_SIZE 12 /* a TCP option, in each packet */

tl_route route_to(const union ip_address *address)
{
    tl_route route = {.address_size = address_size(address), .socket_type = SOCK_STREAM};
    memcpy(&route.address, address, route.address_size);
    return route;
}

const char *route_format(const tl_route *route, char text[ADDRESS_TEXT_SIZE])
{
    return address_format(&route->address, route->address_size, text);
}

/* Of IP and TCP, without options. */
static unsigned header_size(const struct probe *probe)
{
    return probe->route.address.ss_family == AF_INET ? 40 : 60;
}

static tl_status await(const struct probe *probe, short events)
{
    struct timespec timeout = clock_timespec(probe->timeout);
    if (ppoll(&(struct pollfd){probe->channel.fd, events}, 1, &timeout, NULL) > 0)
        return TL_OK;
    return FAIL(TL_ERR_STALLED, "it takes the connection, and then is silent");
}

/* `*size` is what remains. */
static tl_status move(struct probe *probe, tl_status (*step)(struct channel *, tl_vector *),
                      void *bytes, size_t *size)
{
    struct iovec storage;
    tl_vector remaining = vector_of(&storage, bytes, *size);
    tl_status status;
    while ((status = step(&probe->channel, &remaining)) == TL_PENDING &&
           !(status = await(probe, probe->channel.awaited)))
        continue;
    *size = remaining.bytes;
    return status;
}

static tl_status send_all(struct probe *probe, void *bytes, size_t size)
{
    return move(probe, channel_send, bytes, &size);
}

static tl_status receive_all(struct probe *probe, void *bytes, size_t size)
{
    return move(probe, channel_receive, bytes, &size);
}

static tl_status dial(struct probe *probe)
{
    const tl_route *route = &probe->route;
    int fd =
        FD_OPEN(socket(route->address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    probe->channel = (struct channel){.fd = fd};
    if (fd >= 0) {
        tcp_set_options(fd);
        /* The SYN carries this limit, so the other end keeps to it too. */
        if (probe->mtu)
            socket_set(fd, IPPROTO_TCP, TCP_MAXSEG, (int)(probe->mtu - header_size(probe)));
        if (route->needs_binding)
            setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, route->interface, sizeof route->interface);
    }
    if (fd < 0 ||
        (connect(fd, &route_address(route)->any, route->address_size) && errno != EINPROGRESS))
        probe->error = errno;
    else if (await(probe, POLLOUT))
        probe->error = ETIMEDOUT;
    else
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &probe->error, &(socklen_t){sizeof probe->error});
    errno = probe->error;
    return errno == ETIMEDOUT ? FAIL(TL_ERR_UNREACHABLE, "nothing answers there")
           : errno            ? FAIL(TL_ERR_UNREACHABLE, "%m")
                              : TL_OK;
}

static tl_status secure(struct probe *probe)
{
    tl_status status;
    while ((status = channel_secure(&probe->channel, probe->secret, true)) == TL_PENDING &&
           !(status = await(probe, probe->channel.awaited)))
        continue;
    return status;
}

void probe_close(struct probe *probe)
{
    channel_close(&probe->channel);
}

/* ---- To a listener ---- */

tl_status probe_open_listener(struct probe *probe, struct greeting *greeting)
{
    uint8_t bytes[GREETING_SIZE];
    size_t left = sizeof bytes;
    tl_status status = dial(probe) ?: move(probe, channel_receive, bytes, &left);
    return left == sizeof bytes ? status : greeting_decode(bytes, sizeof bytes - left, greeting) ?: status;
}

tl_status probe_fetch(struct probe *probe, void **metadata, size_t *size)
{
    uint8_t bytes[MESSAGE_HEADER_SIZE];
    struct message_header header = {REQUEST_FETCH};
    message_header_encode(bytes, &header);
    tl_status status = secure(probe) ?: send_all(probe, bytes, sizeof bytes);
    if (status ||
        (status = receive_all(probe, bytes, sizeof bytes) ?: message_header_decode(bytes, &header)))
        return status;
    if (header.code)
        return FAIL(TL_ERR_PROTOCOL, "the listener refused");
    *metadata = malloc((*size = header.size) + 1);
    return *metadata ? receive_all(probe, *metadata, *size) : FAIL_NO_MEMORY("metadata");
}

/* ---- To an agent ---- */

static tl_status check_welcome(const uint8_t bytes[WELCOME_SIZE], const struct contact *contact)
{
    struct welcome welcome;
    if (!welcome_decode(bytes, &welcome))
        return FAIL(TL_ERR_PROTOCOL, "what answers there is not this version of Towline");
    if (welcome.answer == ANSWER_FULL)
        return FAIL(TL_ERR_LIMIT, "the agent has no room for another connection");
    if (welcome.answer == ANSWER_WRONG_TOKEN)
        return FAIL(TL_ERR_METADATA, "the agent refuses the token");
    if (welcome.answer != ANSWER_WELCOME ||
        !token_equal(welcome.server_token, contact->identity.server_token))
        return FAIL(TL_ERR_STALE, "another agent answers there");
    return TL_OK;
}

static tl_status secure_for_transfers(struct probe *probe)
{
    struct channel *channel = &probe->channel;
    const tl_tls *tls = channel->tls = probe->secret->tls;
    if (!probe->secret->key)
        return FAIL(TL_ERR_DENIED, "the agent encrypts, and there is no secret here");
    return plugin_result(&tls->plugin, tls->open(probe->secret->key, TRANSFERS_PURPOSE, channel->fd,
                                                 true, &channel->link))
               ?: secure(probe);
}

tl_status probe_open_agent(struct probe *probe, const struct contact *contact)
{
    struct hello hello = {.attempt = 1, .name = DOCTOR_NAME};
    uint8_t bytes[HELLO_SIZE];
    memcpy(hello.target, contact->identity.incarnation, sizeof hello.target);
    memcpy(hello.client_token, contact->identity.client_token, sizeof hello.client_token);
    /* As a dialler of its own, a probe displaces no other link. */
    tl_status status = dial(probe) ?: system_random(hello.dialler, sizeof hello.dialler);
    if (status || (contact->encrypts && (status = secure_for_transfers(probe))))
        return status;
    hello_encode(bytes, &hello);
    status = send_all(probe, bytes, HELLO_SIZE) ?: receive_all(probe, bytes, WELCOME_SIZE);
    return status ?: check_welcome(bytes, contact);
}

tl_status probe_await_answer(struct probe *probe)
{
    uint8_t answer[HEADER_SIZE + PROBE_SIZE];
    return move(probe, channel_receive, answer, &probe->unread);
}

tl_status probe_ping(struct probe *probe, size_t padding)
{
    uint8_t ping[HEADER_SIZE + PROBE_SIZE] = {0};
    assert(padding <= PROBE_SIZE);
    frame_encode(ping, &(struct frame){FRAME_PING, .body_size = (uint32_t)padding});
    probe->unread = HEADER_SIZE + padding;
    return send_all(probe, ping, probe->unread) ?: probe_await_answer(probe);
}

static struct tcp_info info_of(const struct probe *probe)
{
    return tcp_read_info(probe->channel.fd, &(uint32_t){0});
}

unsigned probe_mtu(const struct probe *probe)
{
    struct tcp_info info = info_of(probe);
    unsigned options = info.tcpi_options & TCPI_OPT_TIMESTAMPS ? TIMESTAMPS_SIZE : 0;
    /* Loopback's segments follow the window. Elsewhere they show the other end's MTU too. */
    return info.tcpi_pmtu > PROBE_SIZE ? info.tcpi_pmtu
                                       : info.tcpi_snd_mss + header_size(probe) + options;
}

tl_status probe_measure(struct probe *probe, int64_t duration, struct throughput *throughput)
{
    static uint8_t pings[16][HEADER_SIZE + PROBE_SIZE], answers[sizeof pings];
    for (size_t i = 0; i < COUNT_OF(pings); i++)
        frame_encode(pings[i], &(struct frame){FRAME_PING, .body_size = PROBE_SIZE});
    struct iovec out, in;
    tl_vector unsent = {0};
    struct tcp_info before = info_of(probe);
    int64_t start = clock_now(), now = start;
    for (tl_status status = TL_OK; now < start + duration; now = clock_now()) {
        tl_vector room = vector_of(&in, answers, sizeof answers);
        if (!unsent.bytes)
            unsent = vector_of(&out, pings, sizeof pings);
        tl_status sent = channel_send(&probe->channel, &unsent);
        status = sent < 0 ? sent : channel_receive(&probe->channel, &room);
        if (status < 0 || (sent && status && (status = await(probe, POLLIN | POLLOUT))))
            return status;
    }
    struct tcp_info after = info_of(probe);
    *throughput = (struct throughput){
        (double)(after.tcpi_bytes_acked - before.tcpi_bytes_acked) / clock_seconds(now - start),
        (double)after.tcpi_total_retrans / MAX(after.tcpi_segs_out, 1)};
    return TL_OK;
}
