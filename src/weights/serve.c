/* A publisher's answers to the calls of pulls: versions, and the chains that receivers form. */
#include "weights/model.h"

#include <inttypes.h>

#define MAX_PINS 8192

static tl_model *model_of(struct callee *callee)
{
    return CONTAINER_OF(callee, tl_model, callee);
}

static struct pin *find_pin(const tl_model *model, uint64_t id)
{
    struct pin *pin;
    HASH_FIND(hh, model->pins, &id, sizeof id, pin);
    return pin;
}

/* NULL past the limit, or without memory. */
static struct pin *keep_pin(tl_model *model, uint64_t id, const struct inbound *call)
{
    struct pin *pin = find_pin(model, id);
    if (!pin && HASH_COUNT(model->pins) < MAX_PINS)
        pin = HASH_ADD_NEW(model->pins, id, id);
    if (pin)
        pin->caller = call->caller;
    return pin;
}

static void free_pin(struct pin *pin)
{
    free(pin->offer.iov_base);
    free(pin);
}

static void drop_pin(tl_model *model, struct pin *pin)
{
    if (!pin)
        return;
    if (pin->prev)
        DL_DELETE(model->joined, pin);
    HASH_DEL(model->pins, pin); /* NOLINT(clang-analyzer-unix.Malloc) */
    free_pin(pin);
    if (!model->pins)
        progress_wake_waiters(&model->lifetime.context->progress);
}

void model_drop_pins(tl_model *model)
{
    model->joined = NULL;
    HASH_DESTROY_ALL(hh, model->pins, free_pin);
    progress_wake_waiters(&model->lifetime.context->progress);
}

void model_hung_up(struct callee *callee, const struct caller *caller)
{
    tl_model *model = model_of(callee);
    struct pin *pin, *next;
    HASH_ITER (hh, model->pins, pin, next) {
        if (pin->caller == caller)
            drop_pin(model, pin);
    }
    casters_reclaim(model, 0, caller);
}

/* A BEGIN that is still held would otherwise pin the next version, for a pull that has ended. */
static void forget_pull(tl_model *model, uint64_t id)
{
    struct inbound *call, *next;
    DL_FOREACH_SAFE (model->beginning.calls, call, next) {
        if (read_u64(&((struct reader){call->request + 1, call->size - 1})) == id) {
            DL_DELETE(model->beginning.calls, call);
            inbound_reply(call, NULL, 0);
        }
    }
    drop_pin(model, find_pin(model, id));
    casters_reclaim(model, id, NULL);
}

static void reply_version(struct inbound *call, uint64_t version, enum version_state state)
{
    uint8_t reply[9], *next = reply;
    write_u64(&next, version);
    write_u8(&next, state);
    inbound_reply(call, reply, sizeof reply);
}

/* A pull keeps no pin on an older version than it waits for: that would hold up this rank's update,
 * and through a collective, the rank whose update it awaits. */
static void begin(tl_model *model, struct inbound *call, uint64_t id, uint64_t least)
{
    if (least > model->version)
        drop_pin(model, find_pin(model, id));
    bool must_wait = model->state != MODEL_READY && !find_pin(model, id);
    uint64_t version = model->version + must_wait;
    if (version < least || (version == least && must_wait))
        calls_hold(&model->beginning, call);
    else if (must_wait)
        reply_version(call, version, VERSION_COMING);
    else if (model->is_torn)
        inbound_refuse(call, TL_ERR_STALE,
                       "its update to version %" PRIu64 " was broken off, so its tensors may be "
                       "half changed; pull after its next update",
                       version);
    else if (keep_pin(model, id, call))
        reply_version(call, version, VERSION_PINNED);
    else
        inbound_refuse(call, TL_ERR_LIMIT, "it serves at most %d pulls at once", MAX_PINS);
}

static bool offers(const struct pin *pin, uint64_t key)
{
    return read_u64(&((struct reader){pin->offer.iov_base, pin->offer.iov_len})) == key;
}

/* Replies with a byte, and the offer of the latest receiver of the same bytes that joined earlier.
 * Joining again keeps the place in the chain, so a chain never becomes a ring. */
static void join(tl_model *model, struct inbound *call, struct pin *pin, struct reader *request)
{
    uint8_t reply[1 + MAX_OFFER] = {0};
    size_t size = 1;
    const uint8_t *fingerprint = read_span(request, FINGERPRINT_SIZE);
    uint64_t failed = read_u64(request);
    if (request->overrun || request->left > MAX_OFFER) {
        inbound_refuse(call, TL_ERR_PROTOCOL, "it got a malformed call");
        return;
    }
    if (pin && !pin->prev) {
        DL_APPEND(model->joined, pin);
        memcpy(pin->fingerprint, fingerprint, FINGERPRINT_SIZE);
        if (request->left && (pin->offer.iov_base = malloc(request->left)))
            memcpy(pin->offer.iov_base, request->next, pin->offer.iov_len = request->left);
    }
    for (struct pin *at = pin; at && at != model->joined && size == 1;) {
        at = at->prev;
        if (memcmp(at->fingerprint, pin->fingerprint, FINGERPRINT_SIZE) != 0)
            continue;
        if (offers(at, failed))
            at->offer.iov_len = 0;
        if (at->offer.iov_len)
            memcpy(reply + 1, at->offer.iov_base, at->offer.iov_len);
        size += at->offer.iov_len;
    }
    inbound_reply(call, reply, size);
}

void model_called(struct callee *callee, struct inbound *call)
{
    tl_model *model = model_of(callee);
    struct reader request = {call->request, call->size};
    enum message type = read_u8(&request);
    uint64_t id = read_u64(&request), version = read_u64(&request);
    if (!call->caller || request.overrun || !type || type > MESSAGE_RETURN) {
        inbound_refuse(call, TL_ERR_PROTOCOL, "it got a malformed call");
        return;
    }
    if (type == MESSAGE_END)
        forget_pull(model, id);
    if (type == MESSAGE_BEGIN) {
        begin(model, call, id, version);
    } else if (version != model->version || model->state == MODEL_WRITING || model->is_torn) {
        inbound_refuse(call, TL_ERR_STALE,
                       "it began an update before the pull of version %" PRIu64
                       " had ended; pull again, or give its updates a longer timeout",
                       version);
    } else if (type == MESSAGE_JOIN) {
        join(model, call, keep_pin(model, id, call), &request);
    } else if (type == MESSAGE_CAST) {
        casters_queue(model, call);
    } else if (type == MESSAGE_RETURN) {
        casters_take_return(model, call, &request);
    } else {
        if (type == MESSAGE_CHECK)
            keep_pin(model, id, call); /* which a lost path has dropped */
        inbound_reply(call, "", 1);
    }
}
