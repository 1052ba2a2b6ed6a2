/* The target's side: answers one lane's requests for rkeys in order, tells it of those that are
 * revoked, and gives it the maps of leases. */
#include "exec/rdma/driver.h"
#include "exec/rdma/lease_map.h"
#include "net/target.h"

struct rkey_server {
    struct lane_extension extension;
    struct rkey_server *prev, *next;
    struct rdma *rdma; /* NULL if the agent runs none */
    uint64_t asks[RKEY_WINDOW], asked, answered;
    uint64_t revocations_told;
    /* The address is given only after this drain. So what an earlier endpoint of the peer's has
     * left in a software provider's buffers cannot overtake what the next one sends. */
    uint64_t drain;

    uint8_t *map; /* for the LOCATE that is being answered */
    size_t map_size;
    enum refusal map_refusal;
};

/* NULL if the region is gone, or lease-only. Nothing is ever asked of an empty region. */
static const struct region *region_for(const struct rkey_server *server, uint64_t key)
{
    const struct region *region =
        region_by_key(&server->extension.lane->net->registry->regions, key);
    bool is_hidden =
        region && (region->flags & TL_REGION_LEASE_ONLY) && !server->extension.lane->is_own;
    return region && region->size && !is_hidden ? region : NULL;
}

static bool has_revocation(const struct rkey_server *server)
{
    return server->rdma && server->revocations_told != server->rdma->revocations;
}

static bool has_frame(const struct lane_extension *extension)
{
    const struct rkey_server *server = (const struct rkey_server *)extension;
    if (has_revocation(server))
        return true;
    if (server->answered == server->asked || !server->rdma)
        return server->answered < server->asked;
    uint64_t key = server->asks[server->answered % RKEY_WINDOW];
    const struct mr *mr = region_for(server, key) ? mr_find(server->rdma, key) : NULL;
    return key ? !mr || mr->state != MR_REQUESTED : server->rdma->drains >= server->drain;
}

static enum refusal decline(uint8_t **body, const char *reason)
{
    write_bytes(body, reason, strnlen(reason, MAX_REASON));
    return REFUSAL_UNMAPPED;
}

static enum refusal write_address(const struct rdma *rdma, uint8_t **body)
{
    write_u8(body, rdma->library);
    write_u8(body, rdma->nics.at->kind);
    write_bytes(body, rdma->backend.traits.address.bytes, rdma->backend.traits.address.size);
    return REFUSAL_NONE;
}

static enum refusal write_key(const struct rkey_server *server, uint64_t key, uint8_t **body)
{
    if (!region_for(server, key))
        return REFUSAL_GONE;
    struct mr *mr = mr_find(server->rdma, key);
    if (mr)
        mr->has_sent_rkey = true;
    if (!mr || mr->state != MR_REGISTERED)
        return decline(body, mr_failure(mr));
    write_u64(body, mr->memory.address);
    write_u64(body, mr->memory.size);
    write_u8(body, mr->memory.is_read_only);
    write_bytes(body, mr->packed, mr->packed_size);
    return REFUSAL_NONE;
}

static void send_revocation(struct rkey_server *server)
{
    const struct rdma *rdma = server->rdma;
    struct frame frame = {FRAME_RKEY_REVOKED};
    if (rdma->revocations - server->revocations_told > RECENT_REVOCATIONS)
        server->revocations_told = rdma->revocations;
    else
        frame.value = rdma->revoked[server->revocations_told++ % RECENT_REVOCATIONS];
    lane_send_private(server->extension.lane, frame, NULL, NULL, 0);
}

static void send_frame(struct lane_extension *extension)
{
    struct rkey_server *server = (struct rkey_server *)extension;
    if (has_revocation(server)) {
        send_revocation(server);
        return;
    }
    uint64_t key = server->asks[server->answered++ % RKEY_WINDOW];
    uint8_t *body = lane_body(server->extension.lane);
    char reasons[MAX_REASON + 1];
    if (!server->rdma)
        rdma_explain(rdma_executor_of(server->extension.lane->net), reasons, sizeof reasons);
    enum refusal refusal = !server->rdma ? decline(&body, reasons)
                           : key         ? write_key(server, key, &body)
                                         : write_address(server->rdma, &body);
    lane_send_private(server->extension.lane,
                      (struct frame){FRAME_RKEY, .refusal = refusal, .value = key}, body, NULL, 0);
}

static void close_server(struct lane_extension *extension)
{
    struct rkey_server *server = (struct rkey_server *)extension;
    if (server->rdma)
        DL_DELETE(server->rdma->servers, server);
    free(server->map);
    lane_drop_extension(extension);
}

/* The lane's server is made on first use. NULL without memory. */
static struct rkey_server *server_of(struct lane *lane)
{
    static const struct lane_extension_ops ops = {has_frame, send_frame, .close = close_server};
    struct rkey_server *server = lane_extension(lane, &ops);
    if (server || !(server = lane_add_extension(lane, &ops, sizeof *server)))
        return server;
    if ((server->rdma = rdma_executor_of(lane->net)->running)) {
        server->revocations_told = server->rdma->revocations;
        DL_APPEND(server->rdma->servers, server);
    }
    return server;
}

void rkey_servers_wake(struct rdma *rdma)
{
    struct rkey_server *server;
    DL_FOREACH (rdma->servers, server) {
        if (has_frame(&server->extension))
            task_wake(&server->extension.lane->task);
    }
}

const char *rkey_request_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct rkey_server *server = server_of(lane);
    if (!server)
        return "there is no memory for its request";
    if (server->asked - server->answered == RKEY_WINDOW)
        return "it asked for too many keys at once";
    server->asks[server->asked++ % RKEY_WINDOW] = frame->value;
    struct rdma *rdma = server->rdma;
    const struct region *region = region_for(server, frame->value);
    if (rdma && region) {
        mr_request(rdma, region);
    } else if (rdma && !frame->value) {
        server->drain = rdma->drains + 1;
        rdma->wants_drain = true;
        driver_wake(rdma);
    }
    return NULL;
}

/* ---- Maps of leases ---- */

static void finish_locate(struct lane *lane)
{
    struct rkey_server *server = server_of(lane);
    free(server->map);
    server->map = NULL;
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)server->map_refusal,
                          .value = lane->in->frame.value};
    lane_send_private(lane, frame, NULL, NULL, 0);
}

static void send_map(struct lane *lane)
{
    struct rkey_server *server = server_of(lane);
    lane_send_private(lane, (struct frame){FRAME_DATA, .value = server->map_size}, NULL,
                      server->map, server->map_size);
    target_owe(lane, finish_locate);
}

const char *locate_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct rkey_server *server = server_of(lane);
    if (!server)
        return "there is no memory for its request";
    if (body->left)
        return "it sent a malformed question about a lease";
    tl_lease *lease;
    enum refusal refusal = lease_find(lane->net->registry, frame->value, TL_LEASE_READ, &lease);
    if (!refusal && lease_has_map(lease))
        server->map = lease_map_encode(lease->blocks, &server->map_size);
    server->map_refusal = refusal || server->map ? refusal : REFUSAL_UNMAPPED;
    lane->budget =
        MIN(lane->budget, 1); /* a map takes a pass over every run, so a flood must yield */
    target_owe(lane, server->map ? send_map : finish_locate);
    return NULL;
}
