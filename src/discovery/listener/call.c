/* Calls a listener, on the caller's own thread.
 *
 * Nothing is sent until the listener has authenticated itself. Every request can be repeated
 * harmlessly, so a name that does not resolve, or a connection that is refused or lost, is tried
 * again until the timeout. Waits wake periodically, to check whether the agent has closed or the
 * call was interrupted.
 */
#include "discovery/listener/channel.h"
#include "discovery/listener/lookup.h"
#include "discovery/listener/peercred.h"
#include "discovery/listener/race.h"
#include "platform/fd.h"
#include "platform/patience.h"
#include "platform/text.h"
#include "platform/vector.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>

#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (200 * MILLISECOND)
#define ADDRESS_LIFETIME SECOND /* a restarted pod keeps its name, and not its address */

struct call {
    tl_agent *agent;
    const tl_patience *patience;
    int64_t deadline;
    struct address_list addresses;
    int64_t resolved_at;
    char failure[TL_MAX_MESSAGE + 1]; /* of the latest try */
    struct channel channel;
    struct message_header request;
    void *content;
    char *reply;
    size_t reply_size;
};

static tl_status check_still_wanted(const struct call *call)
{
    if (patience_is_interrupted(call->patience))
        return FAIL(TL_ERR_CANCELLED, "the call was interrupted");
    return agent_check_open(call->agent);
}

/* Waits for the channel, if it is open. TL_PENDING when `limit` or the call's deadline passes. */
static tl_status await(struct call *call, int64_t limit)
{
    int64_t until = MIN(call->deadline, clock_after(clock_now(), limit));
    for (;;) {
        tl_status status = check_still_wanted(call);
        int64_t left = until - clock_now();
        if (status || left <= 0)
            return status ? status : TL_PENDING;
        struct timespec slice = clock_timespec(MIN(left, INTERRUPT_INTERVAL));
        if (ppoll(&(struct pollfd){call->channel.fd, call->channel.awaited}, 1, &slice, NULL) > 0)
            return TL_OK;
    }
}

static tl_status await_listener(struct call *call)
{
    tl_status status = await(call, agent_context(call->agent)->options.stall_timeout);
    return status == TL_PENDING ? FAIL(TL_ERR_UNREACHABLE, "the listener did not answer in time")
                                : status;
}

static tl_status move_all(struct call *call, tl_status (*move)(struct channel *, tl_vector *),
                          void *bytes, size_t size)
{
    struct iovec storage;
    tl_vector remaining = vector_of(&storage, bytes, size);
    tl_status status;
    while ((status = move(&call->channel, &remaining)) == TL_PENDING &&
           !(status = await_listener(call)))
        continue;
    return status;
}

static int64_t next_check(const struct call *call)
{
    return MIN(call->deadline, clock_now() + INTERRUPT_INTERVAL);
}

/* Follows a slice of a wait: TL_PENDING if the wait goes on, or TL_ERR_DEADLINE. */
static tl_status check_wait(const struct call *call)
{
    return check_still_wanted(call) ?: clock_now() < call->deadline ? TL_PENDING : TL_ERR_DEADLINE;
}

/* Addresses that were found earlier stay in use while the name does not resolve. */
static tl_status resolve(struct call *call, const char *address)
{
    if (call->addresses.count && clock_now() < call->resolved_at + ADDRESS_LIFETIME)
        return TL_OK;
    struct lookup *lookup;
    tl_status status = lookup_start(address, &agent_context(call->agent)->progress.cores, &lookup);
    if (status)
        return status;
    while ((status = lookup_wait(lookup, next_check(call), &call->addresses)) == TL_PENDING &&
           (status = check_wait(call)) == TL_PENDING)
        continue;
    lookup_release(lookup);
    call->resolved_at = clock_now();
    if (status == TL_ERR_DEADLINE)
        return FAIL(TL_ERR_DISCONNECTED, "%s",
                    *call->failure ? call->failure : "the name service did not answer in time");
    if (status == TL_ERR_UNREACHABLE)
        return call->addresses.count ? TL_OK : TL_ERR_DISCONNECTED;
    return status;
}

/* Opens the channel to whichever address greets first. */
static tl_status dial(struct call *call, struct greeting *greeting)
{
    int64_t stall_timeout = agent_context(call->agent)->options.stall_timeout;
    struct race race = {&call->addresses, MIN(HANDSHAKE_TIME, stall_timeout)};
    tl_status status;
    while ((status = race_run(&race, next_check(call), &call->channel.fd, greeting)) ==
               TL_PENDING &&
           (status = check_wait(call)) == TL_PENDING)
        continue;
    if (status == TL_ERR_DEADLINE)
        status = race_abandon(&race);
    race_close(&race);
    return status;
}

static tl_status connect_unix_socket(struct call *call, const struct greeting *greeting)
{
    tl_status status = dialled_address_find(call->channel.fd, &call->request.dialled);
    if (status)
        return status;
    channel_close(&call->channel);
    struct sockaddr_un address;
    socklen_t size = unix_socket_address(greeting->unix_socket, &address);
    int fd = FD_OPEN(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    call->channel.fd = fd;
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, size) == 0)
        return peercred_check_user(fd);
    if (errno != ECONNREFUSED)
        return FAIL(TL_ERR_DISCONNECTED, "cannot reach the listener's Unix socket: %m");
    return FAIL(TL_ERR_DENIED, "the listener is behind a forwarded port, or has just closed; to "
                               "reach another host or container, " SECRET_REMEDY);
}

static tl_status authenticate(struct call *call, const struct greeting *greeting)
{
    const struct secret *secret = &agent_context(call->agent)->options.secret;
    if (greeting->has_secret != (secret->key != NULL))
        return FAIL(TL_ERR_DENIED, "%s has a secret and %s has none; " SECRET_REMEDY,
                    secret->key ? "this agent" : "the listener",
                    secret->key ? "the listener" : "this agent");
    if (!secret->key)
        return connect_unix_socket(call, greeting);
    tl_status status;
    while ((status = channel_secure(&call->channel, secret, true)) == TL_PENDING &&
           !(status = await_listener(call)))
        continue;
    return status == TL_ERR_DENIED ? FAIL(status, "%s; " SECRET_REMEDY, tl_last_error()) : status;
}

static tl_status refusal(const struct call *call, unsigned code)
{
    static const tl_status passed_on[] = {TL_ERR_METADATA, TL_ERR_DENIED, TL_ERR_STALE,
                                          TL_ERR_LIMIT, TL_ERR_NO_MEMORY};
    tl_status status = TL_ERR_PROTOCOL;
    for (size_t i = 0; i < COUNT_OF(passed_on); i++) {
        if ((int)code == -passed_on[i])
            status = passed_on[i];
    }
    size_t length = MIN(call->reply_size, TL_MAX_MESSAGE);
    for (size_t i = 0; i < length; i++) {
        if (!text_is_name(&call->reply[i], 1))
            call->reply[i] = '?';
    }
    return FAIL(status, "the listener refused: %.*s", (int)length, call->reply);
}

static tl_status exchange(struct call *call)
{
    uint8_t bytes[MESSAGE_HEADER_SIZE];
    struct message_header reply;
    message_header_encode(bytes, &call->request);
    tl_status status = move_all(call, channel_send, bytes, sizeof bytes)
                           ?: move_all(call, channel_send, call->content, call->request.size);
    if (status || (status = move_all(call, channel_receive, bytes, sizeof bytes)) ||
        (status = message_header_decode(bytes, &reply)))
        return status;
    free(call->reply);
    call->reply_size = reply.size;
    if (!(call->reply = malloc(call->reply_size + 1)))
        return FAIL_NO_MEMORY("a peer's metadata");
    status = move_all(call, channel_receive, call->reply, call->reply_size);
    return !status && reply.code ? refusal(call, reply.code) : status;
}

/* TL_ERR_DISCONNECTED means that it is worth another try. */
static tl_status attempt(struct call *call, const char *address)
{
    struct greeting greeting = {0};
    tl_status status = resolve(call, address) ?: dial(call, &greeting);
    if (status)
        return status;
    status = authenticate(call, &greeting) ?: exchange(call);
    channel_close(&call->channel);
    if (status == TL_ERR_DISCONNECTED)
        return FAIL(status, "no listener answered in time (%s)", tl_last_error());
    return status;
}

static tl_status call_with_retries(struct call *call, const char *address)
{
    call->channel.fd = -1;
    call->deadline = clock_after(clock_now(), call->patience->timeout);
    tl_status status = check_still_wanted(call);
    for (int64_t pause = FIRST_PAUSE; !status; pause = MIN(2 * pause, LONGEST_PAUSE)) {
        if ((status = attempt(call, address)) != TL_ERR_DISCONNECTED)
            break;
        /* The check for an interruption may make other calls on this thread. */
        snprintf(call->failure, sizeof call->failure, "%s", tl_last_error());
        if ((status = await(call, pause)) == TL_PENDING)
            status = clock_now() < call->deadline ? TL_OK
                                                  : FAIL(TL_ERR_UNREACHABLE, "%s", call->failure);
    }
    return status;
}

static tl_status finish(struct call *call, tl_status status, const char *verb, const char *address)
{
    free(call->addresses.at);
    free(call->content);
    free(call->reply);
    return status ? FAIL(status, "cannot %s '%s': %s", verb, address, tl_last_error()) : TL_OK;
}

tl_status tl_peer_fetch(tl_agent *agent, const char *address, const tl_patience *patience,
                        tl_peer **peer)
{
    REQUIRE(agent && address && patience && peer);
    struct call call = {.agent = agent, .patience = patience, .request.code = REQUEST_FETCH};
    tl_status status =
        call_with_retries(&call, address) ?: tl_peer_add(agent, call.reply, call.reply_size, peer);
    return finish(&call, status, "fetch metadata from", address);
}

static tl_status push(tl_agent *agent, const char *address, enum request request, bool is_full,
                      const tl_region_id *regions, size_t count, const tl_patience *patience)
{
    struct call call = {.agent = agent, .patience = patience};
    size_t size = 0;
    tl_status status =
        is_full ? tl_metadata_export(agent, &call.content, &size)
                : tl_metadata_export_partial(agent, regions, count, &call.content, &size);
    call.request = (struct message_header){.code = request, .size = (uint32_t)size};
    if (!status)
        status = call_with_retries(&call, address);
    return finish(&call, status, request == REQUEST_ANNOUNCE ? "announce to" : "withdraw from",
                  address);
}

tl_status tl_agent_announce(tl_agent *agent, const char *address, const tl_patience *patience)
{
    REQUIRE(agent && address && patience);
    return push(agent, address, REQUEST_ANNOUNCE, true, NULL, 0, patience);
}

tl_status tl_agent_announce_partial(tl_agent *agent, const char *address,
                                    const tl_region_id *regions, size_t count,
                                    const tl_patience *patience)
{
    REQUIRE(agent && address && patience);
    REQUIRE(regions || !count);
    return push(agent, address, REQUEST_ANNOUNCE, false, regions, count, patience);
}

/* Metadata without regions says who we are, and its token proves it. */
tl_status tl_agent_withdraw(tl_agent *agent, const char *address, const tl_patience *patience)
{
    REQUIRE(agent && address && patience);
    return push(agent, address, REQUEST_WITHDRAW, false, NULL, 0, patience);
}
