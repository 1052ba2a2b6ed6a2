/* Asking the peer for its address and keys, and forgetting those that it revokes. */
#include "core/lane.h"
#include "core/rdma/link.h"
#include "platform/text.h"

static struct grant *find(const struct rdma_link *link, uint64_t key)
{
    struct grant *grant;
    HASH_FIND(hh, link->grants, &key, sizeof key, grant);
    return grant;
}

struct grant *grant_want(struct rdma_link *link, uint64_t key)
{
    struct grant *grant = find(link, key);
    if (grant || !(grant = calloc(1, sizeof *grant)))
        return grant;
    grant->key = key;
    HASH_ADD(hh, link->grants, key, sizeof key, grant);
    if (!HASH_ADDED(grant, hh)) {
        free(grant);
        return NULL;
    }
    DL_APPEND(link->wanted, grant);
    link_ask(link);
    return grant;
}

void grant_retire(struct rdma_link *link, struct grant *grant)
{
    HASH_DEL(link->grants, grant);
    DL_APPEND(link->retired, grant);
    link_wake(link);
}

void grants_retire_answered(struct rdma_link *link)
{
    struct grant *grant, *next;
    HASH_ITER (hh, link->grants, grant, next) {
        if (grant->state == GRANT_ANSWERED)
            grant_retire(link, grant);
    }
}

void grants_drop_retired(struct rdma_link *link)
{
    struct grant *grant, *next;
    DL_FOREACH_SAFE (link->retired, grant, next) {
        if (link_uses(link, grant->handle))
            continue;
        if (grant->handle)
            link->rdma->backend.table->drop_key(grant->handle);
        DL_DELETE(link->retired, grant);
        free(grant->packed);
        free(grant);
    }
}

void grants_drop_all(struct rdma_link *link)
{
    link->wanted = NULL;
    while (link->grants)
        grant_retire(link, link->grants);
    grants_drop_retired(link);
}

void grants_renew(struct rdma_link *link)
{
    grants_retire_answered(link);
    for (struct grant *grant = link->grants; grant; grant = grant->hh.next) {
        if (grant->state == GRANT_ASKED)
            DL_APPEND(link->wanted, grant);
        grant->state = GRANT_WANTED;
    }
    link->keys_asked = 0;
    if (link->state == LINK_ASKED)
        link->state = LINK_IDLE;
}

static bool needs_address(const struct rdma_link *link)
{
    return link->state == LINK_IDLE && (link->small || link->large);
}

bool rdma_link_has_ask(const struct rdma_link *link)
{
    return needs_address(link) || (link->wanted && link->keys_asked < ASK_WINDOW - 1);
}

void rdma_link_send_ask(struct rdma_link *link, struct lane *lane)
{
    struct frame frame = {FRAME_ASK};
    if (needs_address(link)) {
        link->state = LINK_ASKED;
    } else {
        struct grant *grant = link->wanted;
        DL_DELETE(link->wanted, grant);
        grant->state = GRANT_ASKED;
        link->keys_asked++;
        frame.value = grant->key;
    }
    access_private(&lane->out->access, NULL, 0);
    lane_send(lane, frame, NULL);
}

bool rdma_link_awaits_answer(const struct rdma_link *link)
{
    return link->state == LINK_ASKED || link->keys_asked;
}

/* The rest of the body, with a zero after it. NULL without memory. */
static void *copy_rest(const struct reader *body)
{
    void *copy = calloc(1, body->left + 1);
    return copy ? memcpy(copy, body->next, body->left) : NULL;
}

static const char *address_arrived(struct rdma_link *link, const struct frame *frame,
                                   struct reader *body)
{
    const struct rdma *rdma = link->rdma;
    if (frame->refusal) {
        link_give_up(link, false, "the peer has no RDMA (%.*s)", (int)body->left, body->next);
        return NULL;
    }
    size_t library = read_u8(body), kind = read_u8(body);
    if (!body->left || library >= RDMA_LIBRARIES)
        return "it sent a malformed address";
    if (library != rdma->library) {
        link_give_up(link, false, "the peer runs %s; give both ends the same `transports`",
                     rdma_names[library]);
    } else if (kind != rdma->nics.at->kind) {
        link_give_up(link, false, "the peer has another kind of NIC");
    } else {
        /* An agent's address never changes, and the driver reads it without the lock. */
        if (!link->address && (link->address = copy_rest(body)))
            link->address_size = body->left;
        if (!link->address)
            return "there is no memory for its address";
        link->state = LINK_READY;
        link_wake(link);
    }
    return NULL;
}

static const char *key_arrived(struct rdma_link *link, struct grant *grant,
                               const struct frame *frame, struct reader *body)
{
    if (!frame->refusal) {
        grant->address = read_u64(body);
        grant->size = read_u64(body);
        grant->is_read_only = read_u8(body);
        if (!body->left)
            return "it sent a malformed key";
    }
    if (!(grant->packed = copy_rest(body)))
        return "there is no memory for its key";
    grant->packed_size = body->left;
    grant->refusal = frame->refusal;
    grant->state = GRANT_ANSWERED;
    link->keys_asked--;
    link_wake(link);
    return NULL;
}

const char *rdma_link_hear(struct rdma_link *link, const struct frame *frame, struct reader *body)
{
    if (!link)
        return "it spoke of RDMA unasked";
    struct grant *grant = find(link, frame->value);
    if (frame->type == FRAME_REVOKED) {
        if (!frame->value)
            grants_retire_answered(link);
        else if (grant && grant->state == GRANT_ANSWERED)
            grant_retire(link, grant);
        return NULL;
    }
    if (frame->value ? !grant || grant->state != GRANT_ASKED : link->state != LINK_ASKED)
        return "it granted what was not asked for";
    if (frame->refusal && body->left && !text_is_name((const char *)body->next, body->left))
        return "it sent a malformed reason";
    return frame->value ? key_arrived(link, grant, frame, body)
                        : address_arrived(link, frame, body);
}
