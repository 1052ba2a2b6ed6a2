/* The target's side: answers one lane's requests for rkeys in order, tells it of those that change,
 * and gives it the maps of leases. */
#include "exec/rdma/driver.h"
#include "exec/rdma/lease_map.h"
#include "net/target.h"

struct rkey_server {
    struct lane_extension extension;
    struct rkey_server *prev, *next;
    struct rdma *rdma; /* NULL if the agent runs none */
    uint64_t asks[RKEY_WINDOW], asked, answered;
    uint64_t changes_told;
    /* The address is given only after this drain. So what an earlier endpoint of the peer's has
     * left in a software provider's buffers cannot overtake what the next one sends. */
    uint64_t drain;

    uint8_t *map; /* for the LOCATE that is being answered */
    size_t map_size;
    enum refusal map_refusal;
};

static bool has_change(const struct rkey_server *server)
{
    return server->rdma && server->changes_told != server->rdma->changes;
}

static bool has_frame(const struct lane_extension *extension)
{
    const struct rkey_server *server = (const struct rkey_server *)extension;
    if (has_change(server))
        return true;
    return server->answered < server->asked &&
           (!server->rdma || server->asks[server->answered % RKEY_WINDOW] ||
            server->rdma->drains >= server->drain);
}

/* The peer then packs. An empty reason says that nothing is wrong. */
static enum refusal decline(uint8_t **body, const char *reason)
{
    write_bytes(body, reason, strnlen(reason, MAX_REASON));
    return REFUSAL_UNMAPPED;
}

/* NICs whose addresses do not fit go unused by the direct path. */
static enum refusal write_addresses(struct rdma *rdma, uint8_t **body)
{
    const struct backend *backend = &workers_of(rdma)->backend;
    const uint8_t *end = *body + MAX_RKEYS_SIZE;
    write_u8(body, rdma->library);
    write_u8(body, backend->nics.at->kind);
    for (size_t nic = 0; nic < backend->nics.count; nic++) {
        const tl_rdma_blob *address = &backend->traits[nic].address;
        if (*body + 3 + address->size > end)
            break;
        write_u8(body, nic);
        write_u16(body, address->size);
        write_bytes(body, address->bytes, address->size);
    }
    workers_of(rdma)->may_be_targets = true;
    return REFUSAL_NONE;
}

/* An rkey opens the whole region, and under UCX for writing too. */
static bool may_have_rkey(struct rdma *rdma, const struct region *region)
{
    return region->size && rdma->context->options.rdma_direct != TRISTATE_OFF &&
           !(region->flags & TL_REGION_LEASE_ONLY) &&
           (!(region->flags & TL_REGION_READ_ONLY) ||
            workers_of(rdma)->backend.traits->enforces_rights);
}

static enum refusal write_rkeys(struct rdma *rdma, uint64_t key, uint8_t **body)
{
    struct region *region = region_by_key(&rdma->executor->net->registry->regions, key);
    if (!region)
        return REFUSAL_GONE;
    struct mr *mr = may_have_rkey(rdma, region) ? mr_request(rdma, region) : NULL;
    region->rkey_was_wanted = true;
    if (!mr || mr->state != MR_REGISTERED)
        return decline(body, mr && mr->state == MR_FAILED ? mr_failure(mr) : "");
    write_u64(body, mr->memory.address);
    write_u64(body, mr->memory.size);
    write_u8(body, !(mr->memory.rights & TL_RDMA_REMOTE_WRITE));
    write_bytes(body, mr->packed, mr->packed_size);
    return REFUSAL_NONE;
}

static void send_change(struct rkey_server *server)
{
    const struct rdma *rdma = server->rdma;
    struct frame frame = {FRAME_RKEY_REVOKED};
    if (rdma->changes - server->changes_told > RECENT_CHANGES)
        server->changes_told = rdma->changes;
    else
        frame.value = rdma->changed[server->changes_told++ % RECENT_CHANGES];
    lane_send_private(server->extension.lane, frame, NULL, NULL, 0);
}

static void send_frame(struct lane_extension *extension)
{
    struct rkey_server *server = (struct rkey_server *)extension;
    if (has_change(server)) {
        send_change(server);
        return;
    }
    uint64_t key = server->asks[server->answered++ % RKEY_WINDOW];
    uint8_t *body = lane_body(server->extension.lane);
    char reasons[MAX_REASON + 1];
    if (!server->rdma)
        rdma_explain(rdma_executor_of(server->extension.lane->net), reasons, sizeof reasons);
    enum refusal refusal = !server->rdma ? decline(&body, reasons)
                           : key         ? write_rkeys(server->rdma, key, &body)
                                         : write_addresses(server->rdma, &body);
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
        server->changes_told = server->rdma->changes;
        DL_APPEND(server->rdma->servers, server);
    }
    return server;
}

static void wake_servers(struct rdma *rdma)
{
    struct rkey_server *server;
    DL_FOREACH (rdma->servers, server) {
        if (has_frame(&server->extension))
            task_wake(&server->extension.lane->task);
    }
}

void rkey_servers_announce(struct rdma *rdma, uint64_t key)
{
    rdma->changed[rdma->changes++ % RECENT_CHANGES] = key;
    wake_servers(rdma);
}

void rkey_servers_drained(struct workers *workers)
{
    struct rdma *rdma = CONTAINER_OF(workers, struct rdma, streams.workers);
    rdma->drains++;
    wake_servers(rdma);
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
    if (rdma && !frame->value && workers_are_software(workers_of(rdma))) {
        server->drain = rdma->drains + 1;
        workers_drain(workers_of(rdma));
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
