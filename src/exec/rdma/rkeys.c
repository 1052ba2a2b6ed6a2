/* Asking the peer for its addresses and rkeys, and forgetting those that it revokes. */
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

static void free_if_unused(struct rkey *rkey)
{
    if (rkey->state != RKEY_RETIRED || rkey->users)
        return;
    free(rkey->packed.bytes);
    free(rkey);
}

void rkey_retire(struct rdma_link *link, struct rkey *rkey)
{
    HASH_DEL(link->rkeys, rkey); /* NOLINT(clang-analyzer-unix.Malloc): freed ones have left it */
    rkey->state = RKEY_RETIRED;
    free_if_unused(rkey);
}

void rkey_put(struct rkey *rkey)
{
    rkey->users--;
    free_if_unused(rkey);
}

void rkeys_retire_answered(struct rdma_link *link)
{
    struct rkey *rkey, *next;
    HASH_ITER (hh, link->rkeys, rkey, next) {
        if (rkey->state == RKEY_ANSWERED)
            rkey_retire(link, rkey);
    }
}

static bool needs_address(const struct rdma_link *link)
{
    if (link->must_reconnect || link->state == LINK_ASKED)
        return false;
    return link->fences_writes || (link->state == LINK_IDLE && (link->small || link->large));
}

static bool has_question(const struct rdma_link *link)
{
    return needs_address(link) || (link->wanted && link->keys_asked < RKEY_WINDOW - 1);
}

void rkey_client_wake(struct rdma_link *link)
{
    if (link->session && has_question(link))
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
    for (struct rkey *rkey = link->rkeys; rkey; rkey = rkey->hh.next) {
        if (rkey->state != RKEY_REQUESTED)
            continue;
        DL_APPEND(link->wanted, rkey);
        rkey->state = RKEY_WANTED;
    }
    rkeys_retire_answered(link);
    link->keys_asked = 0;
    link->fences_writes = false;
    if (link->state == LINK_ASKED)
        link->state = LINK_IDLE;
    return true;
}

/* Keeps the rest of the body, with a zero after it. */
static const char *keep_rest(struct by_nic *list, const struct reader *body)
{
    free(list->bytes);
    *list = (struct by_nic){.bytes = calloc(1, body->left + 1)};
    if (!list->bytes)
        return "there is no memory for its answer";
    memcpy(list->bytes, body->next, body->left);
    return NULL;
}

static const char *take_list(struct by_nic *list, struct reader *body)
{
    const char *problem = keep_rest(list, body);
    for (size_t size = body->left; !problem && (body->left || !list->nics);) {
        unsigned nic = read_u8(body);
        uint16_t length = read_u16(body), offset = (uint16_t)(size - body->left);
        if (nic >= TL_MAX_NICS || !length || !read_span(body, length))
            return "it sent a malformed address or key";
        list->nics |= 1u << nic;
        list->offsets[nic] = offset;
        list->sizes[nic] = length;
    }
    return problem;
}

static void lift_fence(struct rdma_link *link)
{
    if (link->fences_writes && !--link->session->endpoint.outbox->orphaned_writes)
        session_wake_lanes(link->session);
    link->fences_writes = false;
}

static const char *addresses_arrived(struct rdma_link *link, const struct frame *frame,
                                     struct reader *body)
{
    struct rdma *rdma = link->rdma;
    const char *ours = rdma_names[rdma->library];
    size_t library = frame->refusal ? 0 : read_u8(body), kind = frame->refusal ? 0 : read_u8(body);
    if (!frame->refusal && (!body->left || library >= RDMA_LIBRARIES))
        return "it sent a malformed address";
    lift_fence(link);
    if (frame->refusal) {
        link_lacks_rdma(link, "%s: the peer has no RDMA (%.*s)", ours, (int)body->left, body->next);
    } else if (library != rdma->library) {
        link_lacks_rdma(link, "%s: the peer runs %s; give both ends the same `transports`", ours,
                        rdma_names[library]);
    } else if (kind != workers_of(rdma)->backend.nics.at->kind) {
        link_lacks_rdma(link, "%s: the peer has another kind of NIC", ours);
    } else {
        const char *problem = take_list(&link->addresses, body);
        if (!problem)
            link->state = clock_now() < link->usable_at ? LINK_UNUSABLE : LINK_READY;
        if (link->state == LINK_UNUSABLE)
            link_give_up(link, link->usable_at);
        link_wake(link);
        return problem;
    }
    link_give_up(link, NEVER);
    return NULL;
}

static const char *key_arrived(struct rdma_link *link, struct rkey *rkey, const struct frame *frame,
                               struct reader *body)
{
    if (!frame->refusal) {
        rkey->address = read_u64(body);
        rkey->size = read_u64(body);
        rkey->is_read_only = read_u8(body);
    }
    const char *problem =
        frame->refusal ? keep_rest(&rkey->packed, body) : take_list(&rkey->packed, body);
    if (problem)
        return problem;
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
    return frame->value ? key_arrived(link, rkey, frame, body)
                        : addresses_arrived(link, frame, body);
}
