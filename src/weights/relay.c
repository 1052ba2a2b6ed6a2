/* Fan-out. Receivers that want the same bytes form a chain, in the order in which they join at one
 * of the publishers. Each reads the chunks that have landed at the one before it.
 *
 * A relay's tensors are its user's again once its pull has ended. So a read counts only when a
 * later call has found the same post still running, and each post has a key of its own. That key
 * reaches only agents that have shown the publisher the same fingerprint.
 */
#include "weights/pull.h"

/* Below this, finding a relay costs more than the publishers save. */
#define LEAST_RELAYED (4 * MIB)
#define MOST_PARENTS 16
#define MOST_SILENT_PARENTS 2
#define LINGER_TIME (500 * MILLISECOND)

/* ---- Serving the next receiver ---- */

static tl_pull *pull_of(struct callee *callee)
{
    return CONTAINER_OF(callee, tl_pull, relay.callee);
}

static void hung_up(struct callee *callee, const struct caller *caller)
{
    tl_pull *pull = pull_of(callee);
    if (pull->relay.child == caller) {
        pull->relay.child = NULL;
        pull_wake(pull);
    }
}

static void called(struct callee *callee, struct inbound *call)
{
    tl_pull *pull = pull_of(callee);
    struct relay *relay = &pull->relay;
    struct reader request = {call->request, call->size};
    enum message type = read_u8(&request);
    uint64_t position = read_u64(&request);
    uint8_t landed[8];
    write_u64(&(uint8_t *){landed}, pull->info.bytes_done);
    if (type == MESSAGE_LEAVE) {
        hung_up(callee, call->caller);
        inbound_reply(call, landed, sizeof landed);
        return;
    }
    relay->child = call->caller;
    relay->child_at = position;
    if (relay->failure) {
        inbound_refuse(call, relay->failure, "it cannot relay");
    } else if (type == MESSAGE_OPEN && relay->opening.iov_len) {
        inbound_reply(call, relay->opening.iov_base, relay->opening.iov_len);
    } else if (type == MESSAGE_OPEN) {
        relay->is_wanted = true;
        pull_wake(pull);
        calls_hold(&relay->held, call);
    } else if (position <= pull->info.bytes_done) {
        inbound_reply(call, landed, sizeof landed);
    } else {
        calls_hold(&relay->held, call);
    }
}

static tl_status make_manifest(tl_pull *pull, struct iovec *opening)
{
    struct relay *relay = &pull->relay;
    tl_agent *agent = pull->lifetime.agent;
    const struct matches *matches = &pull->route.matches;
    const struct spans *spans = &pull->tensors.spans;
    const struct shard **shards = malloc((matches->count + 1) * sizeof(struct shard *));
    if (!shards)
        return FAIL_NO_MEMORY("a manifest");
    for (size_t i = 0; i < matches->count; i++)
        shards[i] = matches->needs[i].shard;
    tl_status status = spans_register(spans, agent, TL_REGION_READ_ONLY, &relay->regions)
                           ?: manifest_encode(agent, shards, matches->count, relay->regions,
                                              spans->count, 0, &relay->manifest);
    free((void *)shards);
    return status
               ?: agent_register_unlisted(agent, &(uint64_t){(uintptr_t)relay->manifest.iov_base},
                                          &(uint64_t){relay->manifest.iov_len}, 1,
                                          TL_REGION_READ_ONLY, &relay->manifest_region, NULL)
               ?: tl_metadata_export_partial(agent, &relay->manifest_region, 1, &opening->iov_base,
                                             &opening->iov_len);
}

void relay_prepare(tl_pull *pull)
{
    struct relay *relay = &pull->relay;
    struct iovec opening = {0};
    tl_status status = make_manifest(pull, &opening);
    context_lock(pull->lifetime.context);
    relay->is_wanted = false;
    relay->opening = opening;
    relay->failure = status ?: opening.iov_len > CALL_BYTES ? TL_ERR_LIMIT : TL_OK;
    calls_retry(&relay->held, &relay->callee);
    context_unlock(pull->lifetime.context);
}

static tl_status start_serving(tl_pull *pull)
{
    uint64_t key;
    tl_status status = region_random_keys(&key, 1);
    if (status)
        return status;
    context_lock(pull->lifetime.context);
    pull->relay.callee = (struct callee){key, called, hung_up};
    DL_APPEND(agent_callees(pull->lifetime.agent)->list, &pull->relay.callee);
    context_unlock(pull->lifetime.context);
    return TL_OK;
}

void relay_stop(tl_pull *pull, bool has_succeeded)
{
    struct context *context = pull->lifetime.context;
    struct relay *relay = &pull->relay;
    const struct plan *plan = &pull->route.plan;
    int64_t now = clock_now(), until = now + LINGER_TIME;
    context_lock(context);
    while (has_succeeded && now < until && relay->child &&
           relay->child_at + plan->window >= plan->bytes) {
        context_unlock(context);
        has_succeeded = !pull_pause(pull, agent_ended_transfers(pull->lifetime.agent), until - now);
        now = clock_now();
        context_lock(context);
    }
    if (relay->callee.key)
        DL_DELETE(agent_callees(pull->lifetime.agent)->list, &relay->callee);
    calls_dismiss(&relay->held);
    relay->callee.key = 0;
    relay->child = NULL;
    relay->is_wanted = false;
    context_unlock(context);
}

tl_status relay_deregister(tl_pull *pull)
{
    struct relay *relay = &pull->relay;
    agent_deregister_many(pull->lifetime.agent, &relay->manifest_region, 1);
    tl_status status = agent_deregister_many(pull->lifetime.agent, relay->regions,
                                             relay->regions ? pull->tensors.spans.count : 0);
    free(relay->regions);
    free(relay->manifest.iov_base);
    free(relay->opening.iov_base);
    return status;
}

/* ---- Reading from the one before ---- */

/* Leaves the publisher's reply in its call. `failed` is the key of a relay that has failed, or 0.
 */
static tl_status join(tl_pull *pull, uint64_t failed)
{
    struct source *tracker = pull->route.sources;
    struct iovec contact;
    tl_status status = tl_metadata_export_partial(pull->lifetime.agent, NULL, 0, &contact.iov_base,
                                                  &contact.iov_len);
    if (status)
        return status;
    uint8_t request[MESSAGE_HEAD_SIZE + FINGERPRINT_SIZE + 8 + MAX_OFFER];
    uint8_t *next = message_head(request, MESSAGE_JOIN, pull, pull->version);
    write_u64(&next, pull->fingerprint.low64);
    write_u64(&next, pull->fingerprint.high64);
    write_u64(&next, failed);
    if (8 + contact.iov_len <= MAX_OFFER && !pull->tensors.may_overlap) {
        write_u64(&next, pull->relay.callee.key);
        write_bytes(&next, contact.iov_base, contact.iov_len);
    }
    free(contact.iov_base);
    return call_post(&tracker->call, tracker->peer, tracker->key, request, (size_t)(next - request))
               ?: pull_await(pull, tracker->call.transfer, TL_FOREVER);
}

static void forget(tl_peer *peer)
{
    if (peer)
        tl_peer_remove(peer);
    tl_peer_release(peer);
}

/* Gives the parent a peer that has the region of its manifest, which `bare` lacks. */
static tl_status open_parent(tl_pull *pull, struct source *parent, tl_peer *bare)
{
    tl_status status = TL_OK;
    while (!status && !parent->call.reply.iov_len)
        status = call_post(&parent->call, bare, parent->key, &(uint8_t){MESSAGE_OPEN}, 1)
                     ?: pull_await(pull, parent->call.transfer, RELAY_SILENCE);
    tl_region_info region = {0};
    size_t count;
    if (!status)
        status = agent_add_unlisted_peer(pull->lifetime.agent, parent->call.reply.iov_base,
                                         parent->call.reply.iov_len, &parent->peer)
                     ?: tl_region_list(parent->peer, &region, sizeof region, 1, &count);
    parent->region = region.id;
    parent->region_size = region.size;
    return status;
}

static tl_status fetch_from(tl_pull *pull, uint64_t key, struct reader contact)
{
    struct source parent = {.key = key};
    struct route route = {&parent, 1, .is_relay = true};
    tl_peer *bare = NULL;
    tl_agent *agent = pull->lifetime.agent;
    tl_status status = agent_add_unlisted_peer(agent, contact.next, contact.left, &bare)
                           ?: open_parent(pull, &parent, bare)
                           ?: route_open(pull, &route, RELAY_SILENCE)
                           ?: match_relay(&route.matches, &pull->route.matches, &parent)
                           ?: plan_make(&route.plan, &route.matches, &parent, 1, SOURCE_RELAY,
                                        pull->info.bytes_done)
                           ?: fetch_route(pull, &route);
    if (bare && status != TL_ERR_STALLED)
        say_farewell(&(struct source){bare, key}, 1, &(uint8_t){MESSAGE_LEAVE}, 1);
    route_clear(&route);
    forget(parent.peer);
    forget(bare);
    return status;
}

/* What has landed may have been passed on, and must not be written again; so the plan that is kept
 * for the publishers cannot serve. */
static tl_status fetch_rest(tl_pull *pull)
{
    struct route route = pull->route;
    tl_status status = plan_make(&route.plan, &route.matches, route.sources, route.source_count,
                                 SOURCE_PUBLISHERS, pull->info.bytes_done)
                           ?: fetch_route(pull, &route);
    plan_free(&route.plan);
    return status;
}

tl_status relay_fetch(tl_pull *pull)
{
    bool is_worth_it = pull->route.plan.bytes >= LEAST_RELAYED;
    tl_status status = is_worth_it ? start_serving(pull) : TL_OK;
    uint64_t key = 0;
    for (unsigned tried = 0, silent = 0;
         !status && is_worth_it && tried < MOST_PARENTS && silent < MOST_SILENT_PARENTS; tried++) {
        if ((status = join(pull, key)))
            break;
        struct reader offer = call_reply(&pull->route.sources->call);
        read_span(&offer, 1);
        if (!(key = read_u64(&offer)))
            break;
        status = fetch_from(pull, key, offer);
        if (!status || pull->check.has_failed)
            return status;
        log_write(&pull->lifetime.context->log, LOG_INFO,
                  "no longer pulling '%s' through a relay: %s", pull->name, tl_last_error());
        silent += status == TL_ERR_STALLED;
        status = pull_pause(pull, 0, 0);
    }
    return status ?: pull->info.bytes_done ? fetch_rest(pull) : fetch_route(pull, &pull->route);
}
