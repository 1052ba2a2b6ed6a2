#include "runner/node.h"

#include "platform/text.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#define CHUNK (4 * KIB) /* a part is restored while its check has it in the cache */

/* Pools of devices have the seeds before these. */
enum { STORE_SEED = 2 * MAX_DEVICES, SPARE_SEED };

static const char *const role_names[] = {"initiator", "target"};

/* What each rank tells the others. */
struct contact {
    uint64_t size;
    tl_region_id regions[MAX_DEVICES];
    char metadata[MAX_SHARE - 1024];
};

static bool is_rdma_device(const char *name)
{
    char path[128];
    snprintf(path, sizeof path, "/sys/class/infiniband/%.*s", (int)strcspn(name, ":"), name);
    return access(path, F_OK) == 0;
}

/* A list with a NIC for each device gives each process its own; any other list is used whole. */
static void choose_nics(const struct node *node, char *interfaces, char *rdma, size_t capacity)
{
    const struct plan *plan = node->plan;
    char name[64];
    size_t count = 0;
    for (const char *rest = plan->nics; text_next_item(&rest, name, sizeof name);)
        count++;
    bool is_dealt = count == plan_processes(plan, node->ours.role) && node->ours.device_count == 1;
    const char *rest = plan->nics;
    for (size_t i = 0; text_next_item(&rest, name, sizeof name); i++) {
        if ((!is_dealt || i == node->ours.first_device) && strcasecmp(name, "all") != 0) {
            char *list = is_rdma_device(name) ? rdma : interfaces;
            text_append(list, capacity, "%s%s", *list ? "," : "", name);
        }
    }
}

static tl_status create_agent(struct node *node)
{
    const struct plan *plan = node->plan;
    char name[32], streams[32] = "";
    char interfaces[sizeof plan->nics] = "", rdma[sizeof plan->nics] = "";
    snprintf(name, sizeof name, "%s-%zu", role_names[node->ours.role], node->ours.first_device);
    if (plan->streams)
        snprintf(streams, sizeof streams, "%" PRIu64, plan->streams);
    choose_nics(node, interfaces, rdma, sizeof rdma);
    const tl_option chosen[] = {{"transports", plan->path.transport},
                                {"streams", streams},
                                {"interfaces", interfaces},
                                {"rdma_devices", rdma}};
    /* Ports and addresses from the environment suit one agent on a host, not several. */
    enum { LOCAL_OPTIONS = 3 };
    tl_option options[LOCAL_OPTIONS + COUNT_OF(chosen)] = {
        {"interfaces", "lo"}, {"tcp_port", "0"}, {"metrics", "off"}};
    if (plan->is_local)
        unsetenv("TOWLINE_ADVERTISE"); /* an empty option would take the variable's value */
    size_t count = plan->is_local ? LOCAL_OPTIONS : 0;
    for (size_t i = 0; i < COUNT_OF(chosen); i++) {
        if (*chosen[i].value)
            options[count++] = chosen[i];
    }
    tl_status status = tl_agent_create(name, options, count, &node->agent);
    if (status && (*interfaces || *rdma))
        error_set("with --device_list %s: %s", plan->nics, tl_last_error());
    return status;
}

static tl_status allocate_pool(struct node *node, size_t device)
{
    struct pool *pool = &node->pools[node->ours.role][device];
    pool->is_shareable = node->plan->path.is_shareable;
    if (node->plan->memory[node->ours.role] == DRAM)
        return pool_allocate(pool, node->agent);
    tl_status status = pool_allocate_on_gpu(pool, node->agent, (int)device);
    return status ? FAIL(status, "--%s_seg_type VRAM: %s", role_names[node->ours.role],
                         tl_last_error())
                  : TL_OK;
}

static tl_status write_contact(const struct node *node, struct contact *contact)
{
    void *metadata;
    size_t size;
    tl_status status = tl_metadata_export(node->agent, &metadata, &size);
    if (status)
        return status;
    if (size <= sizeof contact->metadata)
        memcpy(contact->metadata, metadata, contact->size = size);
    free(metadata);
    for (size_t device = 0; device < MAX_DEVICES; device++)
        contact->regions[device] = node->pools[node->ours.role][device].region;
    return contact->size ? TL_OK : FAIL(TL_ERR_LIMIT, "the agent's metadata has %zu bytes", size);
}

/* The ping dials the target, so that no measurement pays for dialling. */
static tl_status connect_link(struct node *node, size_t link, const struct contact *contacts)
{
    size_t device = plan_device_of(node->plan, TARGET, link);
    size_t rank = plan_rank_of(node->plan, TARGET, device);
    const struct contact *contact = &contacts[rank];
    tl_status status = TL_OK;
    if (!node->peers[rank]) {
        status = tl_peer_add(node->agent, contact->metadata,
                             MIN(contact->size, sizeof contact->metadata), &node->peers[rank])
                     ?: message_send(node->peers[rank], MESSAGE_PING, 0, "", 0, TL_FOREVER);
    }
    node->pools[TARGET][device].owner = node->peers[rank];
    node->pools[TARGET][device].region = contact->regions[device];
    return status;
}

static tl_status connect_links(struct node *node, struct team *team)
{
    struct contact *contacts = calloc(team->size + 1, sizeof *contacts);
    if (!contacts)
        return FAIL_NO_MEMORY("metadata");
    tl_status status =
        write_contact(node, &contacts[team->size])
            ?: team_allgather(team, &contacts[team->size], sizeof *contacts, contacts);
    for (size_t i = 0; i < node->ours.link_count && node->ours.role == INITIATOR && !status; i++)
        status = connect_link(node, node->ours.first_link + i, contacts);
    free(contacts);
    return status;
}

tl_status node_open(struct node *node, struct team *team, const struct plan *plan)
{
    node->plan = plan;
    node->ours = plan_assignment(plan, team->rank);
    node->store.pool.seed = STORE_SEED;
    for (enum role role = INITIATOR; role <= TARGET; role++) {
        for (size_t device = 0; device < plan->devices[role]; device++)
            node->pools[role][device] =
                (struct pool){plan->total_size / plan->devices[role], role * MAX_DEVICES + device};
    }
    size_t count = node->ours.link_count * plan_link_requests(plan);
    if (!(node->requests = calloc(count, sizeof *node->requests)))
        return FAIL_NO_MEMORY("requests");
    node->request_count = count;
    tl_status status = create_agent(node);
    for (size_t i = 0; i < node->ours.device_count && !status; i++)
        status = allocate_pool(node, node->ours.first_device + i);
    return status || plan->uses_store ? status : connect_links(node, team);
}

void node_close(struct node *node)
{
    for (size_t i = 0; i < node->request_count; i++) {
        block_list_clear(&node->requests[i].ends[INITIATOR]);
        block_list_clear(&node->requests[i].ends[TARGET]);
    }
    free(node->requests);
    for (size_t rank = 0; rank < COUNT_OF(node->peers); rank++)
        tl_peer_release(node->peers[rank]);
    tl_agent_release(node->agent);
    bench_store_close(&node->store);
    for (size_t device = 0; device < MAX_DEVICES; device++)
        pool_free(&node->pools[node->ours.role][device]);
    pool_free(&node->spare);
    *node = (struct node){0};
}

tl_status node_allocate_spare(struct node *node, uint64_t size)
{
    node->spare = (struct pool){size, SPARE_SEED};
    return pool_allocate(&node->spare, node->agent);
}

const struct pool *node_pool(const struct node *node, size_t index, enum role role)
{
    size_t link = node->ours.first_link + index / plan_link_requests(node->plan);
    if (role == TARGET && node->plan->uses_store)
        return &node->store.pool;
    return &node->pools[role][plan_device_of(node->plan, role, link)];
}

uint64_t node_slice_start(const struct node *node, size_t index, enum role role,
                          uint64_t slice_size)
{
    const struct plan *plan = node->plan;
    size_t number = node->ours.first_link * plan_link_requests(plan) + index;
    return number % (plan_requests(plan) / plan->devices[role]) * slice_size;
}

/* A READ brings the blocks to the spare pool, and a WRITE takes them back. */
static tl_status stage(struct node *node, const struct block_list *list, enum operation operation)
{
    if (list->pool->bytes)
        return TL_OK;
    struct bench_request request = {.ends[TARGET] = *list};
    tl_status status = block_list_in_order(&request.ends[INITIATOR], &node->spare, 0,
                                           (struct step){list->block_size, list->count});
    if (!status)
        status = bench_requests_move(&request, 1, operation);
    block_list_clear(&request.ends[INITIATOR]);
    return status;
}

tl_status node_restore(struct node *node, const struct block_list *list,
                       const struct block_list *source, const char *mover_name)
{
    const struct pool *pool = list->pool;
    uint64_t size = list->block_size;
    tl_status status = source ? stage(node, list, OP_READ) : TL_OK;
    for (size_t i = 0; i < list->count && !status; i++) {
        uint64_t offset = block_list_offset(list, i);
        char *bytes = pool->bytes ? pool->bytes + offset : node->spare.bytes + i * size;
        for (uint64_t done = 0; done < size; done += CHUNK) {
            uint64_t part = MIN(CHUNK, size - done);
            if (source && !pool_matches(source->pool, block_list_offset(source, i) + done,
                                        bytes + done, part))
                return FAIL(TL_ERR_PROTOCOL,
                            "%s of %" PRIu64 " blocks of %" PRIu64 " bytes left WRONG BYTES",
                            mover_name ? mover_name : "a transfer", list->count, size);
            pool_generate(pool, offset + done, bytes + done, part);
        }
    }
    return status ?: stage(node, list, OP_WRITE);
}

bool node_keeps(const struct node *node, enum role role)
{
    return role == node->ours.role || (node->plan->uses_store && !node->store.holds_user_data);
}
