/* The target's side: answers one target's ASKs in order, and tells it of revoked keys. */
#include "exec/rdma/driver.h"
#include "net/lane.h"

struct rkey_server {
    struct rkey_server *prev, *next;
    struct lane *lane;
    struct rdma *rdma; /* NULL if the agent runs none */
    uint64_t asks[RKEY_WINDOW], asked, answered;
    uint64_t revocations_told;
    /* The address is given only after this lull. So what an earlier endpoint of the peer's has left
     * in a software provider's buffers cannot overtake what the next one sends. */
    uint64_t drain;
};

/* NULL if it is gone, or lease-only. Nothing is ever asked of an empty one. */
static const struct region *region_for(const struct rkey_server *server, uint64_t key)
{
    const struct region *region = region_by_key(&server->lane->agent->regions, key);
    bool is_hidden = region && (region->flags & TL_REGION_LEASE_ONLY) && !server->lane->is_own;
    return region && region->size && !is_hidden ? region : NULL;
}

const char *rkey_server_hear(struct rkey_server **slot, struct lane *lane,
                             const struct frame *frame)
{
    struct rkey_server *server = *slot;
    struct rdma *rdma = lane->agent->rdma.running;
    if (!server) {
        if (!(server = *slot = calloc(1, sizeof *server)))
            return "there is no memory for its request";
        *server = (struct rkey_server){.lane = lane, .rdma = rdma};
        if (rdma) {
            server->revocations_told = rdma->revocations;
            DL_APPEND(rdma->servers, server);
        }
    }
    if (server->asked - server->answered == RKEY_WINDOW)
        return "it asked for too many keys at once";
    server->asks[server->asked++ % RKEY_WINDOW] = frame->value;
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

static bool has_revocation(const struct rkey_server *server)
{
    return server->rdma && server->revocations_told != server->rdma->revocations;
}

bool rkey_server_has_frame(const struct rkey_server *server)
{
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
    lane_send(server->lane, frame, NULL);
}

void rkey_server_send(struct rkey_server *server)
{
    access_private(&server->lane->out->access, NULL, 0);
    if (has_revocation(server)) {
        send_revocation(server);
        return;
    }
    uint64_t key = server->asks[server->answered++ % RKEY_WINDOW];
    uint8_t *body = lane_body(server->lane);
    char reasons[MAX_REASON + 1];
    if (!server->rdma)
        rdma_explain(server->lane->agent, reasons, sizeof reasons);
    enum refusal refusal = !server->rdma ? decline(&body, reasons)
                           : key         ? write_key(server, key, &body)
                                         : write_address(server->rdma, &body);
    lane_send(server->lane, (struct frame){FRAME_RKEY, .refusal = refusal, .value = key}, body);
}

void rkey_server_close(struct rkey_server *server)
{
    if (server && server->rdma)
        DL_DELETE(server->rdma->servers, server);
    free(server);
}

void rkey_servers_wake(struct rdma *rdma)
{
    struct rkey_server *server;
    DL_FOREACH (rdma->servers, server) {
        if (rkey_server_has_frame(server))
            task_wake(&server->lane->task);
    }
}
