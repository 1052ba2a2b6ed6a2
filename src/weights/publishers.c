/* A pull's dealings with its publishers.
 *
 * It pins one version at all of them, reads, and then asks each whether that version still stands.
 * A publisher stops saying so before its tensors change. So if all say yes, every byte is of that
 * version, also those that came through other receivers.
 */
#include "weights/pull.h"

#include <inttypes.h>

#define CHECK_INTERVAL (250 * MILLISECOND)
#define FAREWELL_TIME (20 * MILLISECOND)

/* ---- Manifests ---- */

static tl_status post_read(tl_pull *pull, const struct source *source, const struct buffer *buffer,
                           uint64_t start, tl_transfer **read)
{
    struct moves moves = {source->peer, tl_agent_self(pull->lifetime.agent)};
    moves_add_bytes(&moves, &(struct view){buffer->region, start}, &(struct view){source->region},
                    source->region_size);
    return moves_finish(&moves, read) ?: tl_transfer_post(*read);
}

static tl_status decode(tl_pull *pull, struct source *source, size_t number, const char *bytes)
{
    struct manifest *manifest = &source->manifest;
    tl_status status = manifest_decode(manifest, bytes, source->region_size)
                           ?: agent_add_unlisted_peer(pull->lifetime.agent, manifest->metadata,
                                                      manifest->metadata_size, &source->memory);
    for (size_t i = 0; i < manifest->shards.count; i++)
        manifest->shards.at[i].source = (uint32_t)number;
    return status ? FAIL(status, "for '%s', %s", tl_peer_name(source->peer), tl_last_error())
                  : TL_OK;
}

tl_status route_open(tl_pull *pull, struct route *route, int64_t silence)
{
    struct source *sources = route->sources;
    uint64_t total = 1, start = 0;
    for (size_t i = 0; i < route->source_count; i++) {
        if (sources[i].region_size > MAX_MANIFEST)
            return FAIL(TL_ERR_PROTOCOL, "what '%s' has under that name is no model",
                        tl_peer_name(sources[i].peer));
        total += sources[i].region_size;
    }
    struct buffer buffer = {0};
    tl_transfer **reads = calloc(route->source_count + 1, sizeof(tl_transfer *));
    tl_status status =
        reads ? buffer_open(&buffer, pull->lifetime.agent, total, false) : FAIL_NO_MEMORY("a pull");
    for (size_t i = 0; i < route->source_count && !status; start += sources[i++].region_size)
        status = post_read(pull, &sources[i], &buffer, start, &reads[i]);
    start = 0;
    for (size_t i = 0; i < route->source_count && !status; start += sources[i++].region_size)
        status = pull_await(pull, reads[i], silence)
                     ?: decode(pull, &sources[i], i, buffer.memory + start);
    for (size_t i = 0; reads && i < route->source_count; i++)
        tl_transfer_release(reads[i]);
    free((void *)reads);
    buffer_close(&buffer, pull->lifetime.agent);
    return status;
}

static tl_status plan(tl_pull *pull)
{
    struct route *route = &pull->route;
    tl_status status = route_open(pull, route, TL_FOREVER)
                           ?: pull_plan(pull, SOURCE_PUBLISHERS, "at any of the peers");
    pull->is_planned = !status;
    if (status)
        route_clear(route);
    else
        pull->fingerprint =
            matches_fingerprint(&route->matches, route->sources, route->source_count);
    return status;
}

/* ---- Versions ---- */

uint8_t *message_head(uint8_t *bytes, enum message type, const tl_pull *pull, uint64_t version)
{
    write_u8(&bytes, type);
    write_u64(&bytes, pull->id);
    write_u64(&bytes, version);
    return bytes;
}

static tl_status post_message(const tl_pull *pull, struct remote_call *call,
                              const struct source *source, enum message type, uint64_t version)
{
    uint8_t request[MESSAGE_HEAD_SIZE];
    message_head(request, type, pull, version);
    return call_post(call, source->peer, source->key, request, sizeof request);
}

static tl_status call_all(tl_pull *pull, enum message type, uint64_t version)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < pull->route.source_count && !status; i++) {
        struct source *source = &pull->route.sources[i];
        status = post_message(pull, &source->call, source, type, version);
    }
    for (size_t i = 0; i < pull->route.source_count && !status; i++)
        status = pull_await(pull, pull->route.sources[i].call.transfer, TL_FOREVER);
    return status;
}

/* What the publishers have said in one round of BEGIN. */
struct round {
    size_t pinned;
    uint64_t versions[2]; /* the lowest and the highest, counting updates that are under way */
    const tl_peer *peers[2];
};

static struct round tally(const struct route *route)
{
    struct round round = {.versions = {UINT64_MAX, 0}};
    for (const struct source *at = route->sources; at < route->sources + route->source_count;
         at++) {
        struct reader reply = call_reply(&at->call);
        uint64_t version = read_u64(&reply);
        bool is_pinned = read_u8(&reply) == VERSION_PINNED;
        if (reply.overrun)
            continue;
        round.pinned += is_pinned;
        for (int end = 0; end < 2; end++) {
            if (end ? version >= round.versions[1] : version <= round.versions[0]) {
                round.versions[end] = version;
                round.peers[end] = at->peer;
            }
        }
    }
    return round;
}

/* Rounds that only ask take turns with rounds that wait for the highest version. An update may take
 * any time, but ranks that stay out of step for `stall_timeout` will never agree. */
static tl_status agree(tl_pull *pull)
{
    int64_t patience = pull->lifetime.context->options.stall_timeout, in_step_at = clock_now();
    for (uint64_t least = 0;;) {
        tl_status status = call_all(pull, MESSAGE_BEGIN, least);
        if (status)
            return status;
        struct round round = tally(&pull->route);
        bool is_in_step = round.versions[0] == round.versions[1];
        pull->version = round.versions[1];
        if (is_in_step && round.pinned == pull->route.source_count)
            return TL_OK;
        if (!least && !pull->version)
            return FAIL(TL_ERR_PROTOCOL, "the peers did not say which version they have");
        if (!least && is_in_step)
            in_step_at = clock_now();
        if (!least && clock_now() - in_step_at > patience)
            return FAIL(
                TL_ERR_STALE,
                "'%s' is at version %" PRIu64 " and '%s' at %" PRIu64
                ", and they have been out of step for %g s; every rank must make each update",
                tl_peer_name(round.peers[0]), round.versions[0], tl_peer_name(round.peers[1]),
                round.versions[1], clock_seconds(patience));
        least = least ? 0 : pull->version;
    }
}

tl_status publishers_check(tl_pull *pull)
{
    const struct route *route = &pull->route;
    struct remote_call *call = &pull->check.call;
    if (call->transfer && !transfer_has_ended(call->transfer))
        return TL_OK;
    tl_status status = call->transfer ? tl_transfer_wait(call->transfer, 0) : TL_OK;
    int64_t now = clock_now();
    if (!status && now >= pull->check.due) {
        pull->check.due = now + CHECK_INTERVAL;
        status = post_message(pull, call, &route->sources[pull->check.turn++ % route->source_count],
                              MESSAGE_CHECK, pull->version);
    }
    pull->check.has_failed = status;
    return status;
}

void say_farewell(struct source *sources, size_t count, const void *message, size_t size)
{
    char cause[TL_MAX_MESSAGE + 1];
    memccpy(cause, tl_last_error(), '\0', sizeof cause);
    for (struct source *at = sources; at < sources + count; at++)
        call_post(&at->call, at->peer, at->key, message, size);
    int64_t until = clock_now() + FAREWELL_TIME;
    for (struct source *at = sources; at < sources + count; at++) {
        if (at->call.transfer)
            tl_transfer_wait(at->call.transfer, MAX(until - clock_now(), 0));
        call_release(&at->call);
    }
    error_set("%s", cause);
}

/* Tells the publishers that updates need not wait for this pull. */
static void give_up(tl_pull *pull)
{
    uint8_t message[MESSAGE_HEAD_SIZE];
    message_head(message, MESSAGE_END, pull, pull->version);
    say_farewell(pull->route.sources, pull->route.source_count, message, sizeof message);
}

tl_status publishers_pull(tl_pull *pull)
{
    tl_status status = system_random(&pull->id, sizeof pull->id);
    if (status || (!pull->is_planned && (status = plan(pull))))
        return status;
    if (!(status = agree(pull))) {
        pull->check.due = clock_now() + CHECK_INTERVAL;
        pull->check.has_failed = false;
        status = relay_fetch(pull);
    }
    call_release(&pull->check.call);
    if (status || (status = call_all(pull, MESSAGE_END, pull->version)))
        give_up(pull);
    else
        status = fetch_copies(pull);
    relay_stop(pull, !status);
    return status;
}
