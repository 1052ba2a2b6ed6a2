#include "sweep/node.h"

#include "memory/device/device.h"
#include "platform/text.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

struct card {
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

/* A list with a name for each device gives each process its own; any other is used whole. */
static void choose_nics(const struct node *node, char *interfaces, char *rdma, size_t capacity)
{
    const struct plan *plan = node->plan;
    char name[64];
    size_t count = 0;
    for (const char *rest = plan->devices; text_next_item(&rest, name, sizeof name);)
        count++;
    bool is_dealt = count == plan_processes(plan, node->post.role) && node->post.device_count == 1;
    const char *rest = plan->devices;
    for (size_t i = 0; text_next_item(&rest, name, sizeof name); i++) {
        if ((!is_dealt || i == node->post.first_device) && strcasecmp(name, "all") != 0) {
            char *list = is_rdma_device(name) ? rdma : interfaces;
            text_append(list, capacity, "%s%s", *list ? "," : "", name);
        }
    }
}

static tl_status create_agent(struct node *node)
{
    const struct plan *plan = node->plan;
    char name[32], streams[32];
    char interfaces[sizeof plan->devices] = "", rdma[sizeof plan->devices] = "";
    snprintf(name, sizeof name, "%s-%zu", node->post.role == INITIATOR ? "initiator" : "target",
             node->post.first_device);
    snprintf(streams, sizeof streams, "%" PRIu64, plan->of[PROGRESS_THREADS]);
    choose_nics(node, interfaces, rdma, sizeof rdma);
    tl_option options[3];
    size_t count = 0;
    if (*interfaces)
        options[count++] = (tl_option){"interfaces", interfaces};
    if (*rdma)
        options[count++] = (tl_option){"rdma_devices", rdma};
    if (plan->of[PROGRESS_THREADS])
        options[count++] = (tl_option){"streams", streams};
    tl_status status = side_create_agent(name, options, count, plan->is_local, &node->agent);
    if (status && (*interfaces || *rdma))
        error_set("with --device_list %s: %s", plan->devices, tl_last_error());
    return status;
}

static enum setting memory_setting(const struct node *node)
{
    return node->post.role == INITIATOR ? INITIATOR_MEMORY : TARGET_MEMORY;
}

static bool is_on_gpus(const struct node *node)
{
    return node->plan->of[memory_setting(node)] == VRAM;
}

static tl_status create_buffer(struct node *node, size_t device)
{
    struct buffer *buffer = &node->buffers[node->post.role][device];
    uint64_t size = plan_buffer_size(node->plan, node->post.role);
    buffer->owner = tl_agent_self(node->agent);
    if (!is_on_gpus(node)) {
        tl_status status = pool_create(&buffer->pool, size, 0, false);
        return status
                   ? status
                   : tl_register(node->agent, buffer->pool.bytes, size, 0, NULL, &buffer->region);
    }
    tl_status status = device_alloc((int)device, size, &buffer->on_gpu);
    if (status)
        return FAIL(status, "--%s VRAM: %s", plan_flags[memory_setting(node)].name,
                    tl_last_error());
    return tl_register(node->agent, (void *)(uintptr_t)buffer->on_gpu, size,
                       TL_REGION_ON_GPU(device), NULL, &buffer->region);
}

static tl_status create_staging(struct node *node)
{
    struct staging *staging = &node->staging;
    struct step largest = plan_largest_step(node->plan);
    uint64_t size = largest.block_size * largest.batch_size;
    staging->agent = node->agent;
    tl_status status = pool_create(&staging->pool, size, 0, false);
    return status ? status
                  : tl_register(node->agent, staging->pool.bytes, size, 0, NULL, &staging->region);
}

static tl_status write_card(const struct node *node, struct card *card)
{
    void *metadata;
    size_t size;
    tl_status status = tl_metadata_export(node->agent, &metadata, &size);
    if (status)
        return status;
    if (size <= sizeof card->metadata)
        memcpy(card->metadata, metadata, card->size = size);
    free(metadata);
    for (size_t device = 0; device < MAX_DEVICES; device++)
        card->regions[device] = node->buffers[node->post.role][device].region;
    return card->size ? TL_OK : FAIL(TL_ERR_LIMIT, "the agent's metadata has %zu bytes", size);
}

/* Dials too, so that no measurement pays for that. */
static tl_status connect_link(struct node *node, size_t link, const struct card *cards)
{
    size_t device = plan_device_of(node->plan, TARGET, link);
    size_t rank = plan_rank_of(node->plan, TARGET, device);
    const struct card *card = &cards[rank];
    tl_status status = TL_OK;
    if (!node->peers[rank]) {
        status = tl_peer_add(node->agent, card->metadata, MIN(card->size, sizeof card->metadata),
                             &node->peers[rank]);
        if (!status)
            status = message_send(node->peers[rank], MESSAGE_PING, 0, "", 0, TL_FOREVER);
    }
    node->buffers[TARGET][device] = (struct buffer){node->peers[rank], card->regions[device]};
    return status;
}

static tl_status connect_links(struct node *node, struct team *team)
{
    struct card *cards = calloc(team->size + 1, sizeof *cards), *ours = cards + team->size;
    if (!cards)
        return FAIL_NO_MEMORY("metadata");
    tl_status status = write_card(node, ours);
    if (!status)
        status = team_share(team, ours, sizeof *ours, cards);
    for (size_t i = 0; i < node->post.link_count && node->post.role == INITIATOR && !status; i++)
        status = connect_link(node, node->post.first_link + i, cards);
    free(cards);
    return status;
}

tl_status node_open(struct node *node, struct team *team, const struct sweep_options *options)
{
    const struct plan *plan = &options->plan;
    *node = (struct node){plan, plan_post(plan, team->rank)};
    node->stream_count = node->post.link_count * plan_link_streams(plan);
    node->streams = calloc(node->stream_count, sizeof *node->streams);
    node->blocks =
        calloc(2 * node->stream_count * plan_largest_step(plan).batch_size, sizeof *node->blocks);
    tl_status status =
        node->streams && node->blocks ? create_agent(node) : FAIL_NO_MEMORY("blocks");
    if (!status && plan_uses_store(plan))
        status = sweep_store_open(&node->store, node->agent, options);
    for (size_t i = 0; i < node->post.device_count && !status; i++)
        status = create_buffer(node, node->post.first_device + i);
    if (!status && (is_on_gpus(node) || plan_uses_store(plan)))
        status = create_staging(node);
    return status || plan_uses_store(plan) ? status : connect_links(node, team);
}

void node_close(struct node *node)
{
    for (size_t rank = 0; rank < COUNT_OF(node->peers); rank++)
        tl_peer_release(node->peers[rank]);
    tl_agent_release(node->agent);
    sweep_store_close(&node->store);
    for (size_t device = 0; device < MAX_DEVICES; device++) {
        struct buffer *buffer = &node->buffers[node->post.role][device];
        pool_destroy(&buffer->pool);
        device_free((int)device, buffer->on_gpu);
    }
    pool_destroy(&node->staging.pool);
    free(node->streams);
    free(node->blocks);
}

tl_peer *node_first_target(const struct node *node)
{
    size_t device = plan_device_of(node->plan, TARGET, node->post.first_link);
    return node->store.peer ? node->store.peer : node->buffers[TARGET][device].owner;
}

static void lay_out(struct node *node, size_t index, enum role role, struct step step)
{
    const struct plan *plan = node->plan;
    size_t number = node->post.first_link * plan_link_streams(plan) + index;
    const struct buffer *buffer =
        &node->buffers[role][plan_device_of(plan, role, number / plan_link_streams(plan))];
    uint64_t start = plan_slice_start(plan, role, number);
    bool is_stored = role == TARGET && node->store.peer;
    struct batch *batch = &node->streams[index].ends[role];
    *batch = (struct batch){is_stored ? node->store.peer : buffer->owner,
                            node->blocks + (2 * index + role) * step.batch_size, step,
                            buffer->pool.bytes ? buffer->pool.bytes + start : NULL,
                            1 + 2 * number + role};
    for (size_t i = 0; i < step.batch_size; i++)
        batch->blocks[i] = is_stored
                               ? sweep_store_block(&node->store, step, number * step.batch_size + i)
                               : (struct block){buffer->region, start + i * step.block_size};
}

static bool keeps(const struct node *node, enum role role)
{
    return role == node->post.role || (node->store.peer && !node->store.holds_user_data);
}

/* Word that a peer's transfers have ended comes by way of other processes. This takes the agent's
 * lock, which orders our own access to the buffers after its threads' within this process too. */
static tl_status catch_up(const struct node *node)
{
    tl_agent_info info;
    return tl_agent_describe(node->agent, &info, sizeof info);
}

tl_status node_begin_step(struct node *node, struct step step)
{
    tl_status status =
        node->store.peer ? sweep_store_begin_step(&node->store, step) : catch_up(node);
    for (size_t i = 0; i < node->stream_count && !status; i++) {
        for (enum role role = INITIATOR; role <= TARGET && !status; role++) {
            lay_out(node, i, role, step);
            if (keeps(node, role))
                status = batch_fill(&node->streams[i].ends[role], &node->staging);
        }
    }
    return status;
}

tl_status node_settle(struct node *node)
{
    enum role destination = node->plan->of[OP_TYPE] == OP_READ ? INITIATOR : TARGET;
    tl_status status = catch_up(node);
    for (size_t i = 0; i < node->stream_count && keeps(node, destination) && !status; i++) {
        const struct batch *ends = node->streams[i].ends;
        status = batch_settle(&ends[destination], &ends[!destination], &node->staging);
    }
    return status;
}
