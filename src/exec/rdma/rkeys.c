/* Asking the peer for its address and keys, and forgetting those that it revokes. */
#include "exec/rdma/link.h"
#include "platform/text.h"

static struct rkey *find(const struct rdma_link *link, uint64_t key)
{
    struct rkey *rkey;
    HASH_FIND(hh, link->rkeys, &key, sizeof key, rkey);
    return rkey;
}

struct rkey *rkey_request(struct rdma_link *link, uint64_t key)
{
    struct rkey *rkey = find(link, key);
    if (rkey || !(rkey = HASH_ADD_NEW(link->rkeys, key, key)))
        return rkey;
    DL_APPEND(link->wanted, rkey);
    rkey_client_wake(link);
    return rkey;
}

void rkey_retire(struct rdma_link *link, struct rkey *rkey)
{
    HASH_DEL(link->rkeys, rkey);
    DL_APPEND(link->retired, rkey);
    link_wake(link);
}

void rkeys_retire_answered(struct rdma_link *link)
{
    struct rkey *rkey, *next;
    HASH_ITER (hh, link->rkeys, rkey, next) {
        if (rkey->state == RKEY_ANSWERED)
            rkey_retire(link, rkey);
    }
}

void rkeys_drop_retired(struct rdma_link *link)
{
    struct rkey *rkey, *next;
    DL_FOREACH_SAFE (link->retired, rkey, next) {
        if (link_uses(link, rkey->handle))
            continue;
        if (rkey->handle)
            link->rdma->backend.table->drop_key(rkey->handle);
        DL_DELETE(link->retired, rkey);
        free(rkey->packed);
        free(rkey);
    }
}

void rkeys_drop_all(struct rdma_link *link)
{
    link->wanted = NULL;
    while (link->rkeys)
        rkey_retire(link, link->rkeys);
    rkeys_drop_retired(link);
}

static bool needs_address(const struct rdma_link *link)
{
    return link->state == LINK_IDLE && (link->small || link->large);
}

static bool has_question(const struct rdma_link *link)
{
    return needs_address(link) || (link->wanted && link->keys_asked < RKEY_WINDOW - 1);
}

void rkey_client_wake(struct rdma_link *link)
{
    if (has_question(link))
        session_wake_lanes(link->session);
}

static bool has_frame(const struct lane_extension *extension)
{
    return has_question(((const struct rkey_client *)extension)->link);
}

static void send_question(struct lane_extension *extension)
{
    struct rdma_link *link = ((struct rkey_client *)extension)->link;
    struct frame frame = {FRAME_GET_RKEY};
    if (needs_address(link)) {
        link->state = LINK_ASKED;
    } else {
        struct rkey *rkey = link->wanted;
        DL_DELETE(link->wanted, rkey);
        rkey->state = RKEY_REQUESTED;
        link->keys_asked++;
        frame.value = rkey->key;
    }
    lane_send_private(extension->lane, frame, NULL, NULL, 0);
}

static bool awaits_answer(const struct lane_extension *extension)
{
    const struct rdma_link *link = ((const struct rkey_client *)extension)->link;
    return link->state == LINK_ASKED || link->keys_asked;
}

/* The link may have been freed by now. */
static void close_client(struct lane_extension *extension)
{
    free(((struct rkey_client *)extension)->map);
    lane_drop_extension(extension);
}

static const struct lane_extension_ops client_ops = {has_frame, send_question, awaits_answer,
                                                     .close = close_client};

struct rkey_client *rkey_client_of(const struct lane *lane)
{
    return lane_extension(lane, &client_ops);
}

bool rkey_client_open(struct rdma_link *link, struct lane *lane)
{
    struct rkey_client *client = lane_add_extension(lane, &client_ops, sizeof *client);
    if (!client)
        return false;
    client->link = link;
    client->extension.keeps_lane = true;
    rkeys_retire_answered(link);
    for (struct rkey *rkey = link->rkeys; rkey; rkey = rkey->hh.next) {
        if (rkey->state == RKEY_REQUESTED)
            DL_APPEND(link->wanted, rkey);
        rkey->state = RKEY_WANTED;
    }
    link->keys_asked = 0;
    if (link->state == LINK_ASKED)
        link->state = LINK_IDLE;
    return true;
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

static const char *key_arrived(struct rdma_link *link, struct rkey *rkey, const struct frame *frame,
                               struct reader *body)
{
    if (!frame->refusal) {
        rkey->address = read_u64(body);
        rkey->size = read_u64(body);
        rkey->is_read_only = read_u8(body);
        if (!body->left)
            return "it sent a malformed key";
    }
    if (!(rkey->packed = copy_rest(body)))
        return "there is no memory for its key";
    rkey->packed_size = body->left;
    rkey->refusal = frame->refusal;
    rkey->state = RKEY_ANSWERED;
    link->keys_asked--;
    link_wake(link);
    return NULL;
}

const char *rkey_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    const struct rkey_client *client = rkey_client_of(lane);
    if (!client)
        return "it spoke of RDMA unasked";
    struct rdma_link *link = client->link;
    struct rkey *rkey = find(link, frame->value);
    if (frame->type == FRAME_RKEY_REVOKED) {
        if (!frame->value)
            rkeys_retire_answered(link);
        else if (rkey && rkey->state == RKEY_ANSWERED)
            rkey_retire(link, rkey);
        return NULL;
    }
    if (frame->value ? !rkey || rkey->state != RKEY_REQUESTED : link->state != LINK_ASKED)
        return "it granted what was not asked for";
    if (frame->refusal && body->left && !text_is_name((const char *)body->next, body->left))
        return "it sent a malformed reason";
    return frame->value ? key_arrived(link, rkey, frame, body) : address_arrived(link, frame, body);
}
