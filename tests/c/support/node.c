#include "support/node.h"

#include "standin/control.h"

#include <sys/mman.h>

#define MAX_OPTIONS 16

tl_status agent_create(const char *name, const char *options, tl_agent **agent)
{
    char text[512], *rest = text;
    /* Tests freeze a peer to keep a READ running, which must not depend on how busy the machine is.
     */
    snprintf(text, sizeof text, "interfaces=lo log=error cma=off %s", options);
    tl_option parsed[MAX_OPTIONS];
    size_t count = 0;
    for (char *item; (item = strsep(&rest, " "));) {
        if (!*item)
            continue;
        require(count < MAX_OPTIONS);
        parsed[count].name = strsep(&item, "=");
        parsed[count++].value = item;
    }
    return tl_agent_create(name, parsed, count, agent);
}

tl_agent_info agent_info(tl_agent *agent)
{
    tl_agent_info info;
    assert_ok(tl_agent_describe(agent, &info, sizeof info));
    return info;
}

uint16_t agent_port(tl_agent *agent)
{
    tl_transport_info info = {.name = ""};
    for (size_t index = 0; strcmp(info.name, "tcp") != 0; index++)
        assert_ok(tl_agent_transport(agent, index, &info, sizeof info));
    require(info.listening);
    info.detail[strcspn(info.detail, ",")] = '\0';
    const char *colon = strrchr(info.detail, ':');
    require(colon);
    return (uint16_t)strtoul(colon + 1, NULL, 10);
}

static struct blob to_blob(void *bytes, size_t size)
{
    struct blob blob = {.size = size};
    require(size <= sizeof blob.bytes);
    memcpy(blob.bytes, bytes, size);
    free(bytes);
    return blob;
}

struct blob agent_metadata(tl_agent *agent)
{
    void *bytes;
    size_t size;
    assert_ok(tl_metadata_export(agent, &bytes, &size));
    return to_blob(bytes, size);
}

struct blob agent_partial_metadata(tl_agent *agent, tl_region_id region)
{
    void *bytes;
    size_t size;
    assert_ok(tl_metadata_export_partial(agent, &region, 1, &bytes, &size));
    return to_blob(bytes, size);
}

void assert_notified(tl_agent *agent, const char *sender, const char *message)
{
    tl_notification *taken;
    size_t count;
    assert_ok(tl_notification_take(agent, PATIENCE, &taken, 1, &count));
    if (taken->size != strlen(message) || memcmp(taken->message, message, taken->size) != 0)
        fail_at(HERE, "'%.*s' came in place of '%s'", (int)taken->size,
                (const char *)taken->message, message);
    assert_string_equal(taken->sender, sender);
    tl_notification_release(taken);
}

void pool_map(struct pool *pool, size_t size, struct placement placement)
{
    static const enum standin_kind kinds[] = {[GPU_BLOCK] = STANDIN_BLOCK,
                                              [GPU_CHUNKS] = STANDIN_CHUNKS,
                                              [GPU_PRIVATE] = STANDIN_PRIVATE_CHUNKS,
                                              [GPU_FABRIC] = STANDIN_FABRIC_CHUNKS};
    size_t whole = size + 2 * GUARD;
    bool is_on_gpu = placement.memory >= GPU_BLOCK;
    void *start;
    if (is_on_gpu)
        start = (void *)standin_alloc(placement.gpu, kinds[placement.memory], whole, 256 * KIB);
    else if (placement.memory == SHAREABLE)
        assert_ok(tl_memory_alloc(whole, &start));
    else
        start = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(start && start != MAP_FAILED);
    uint64_t address = (uintptr_t)start + GUARD;
    *pool = (struct pool){.bytes = is_on_gpu ? standin_back_door(address) : (void *)address,
                          .address = address,
                          .flags = is_on_gpu ? TL_REGION_ON_GPU(placement.gpu) : 0,
                          .size = size,
                          .memory = placement.memory};
    pool_fill(pool, random_next());
}

void pool_unmap(struct pool *pool)
{
    if (pool->bytes && pool->memory >= GPU_BLOCK)
        standin_free(pool->address - GUARD);
    else if (pool->bytes && pool->memory == SHAREABLE)
        assert_ok(tl_memory_free(pool->bytes - GUARD));
    else if (pool->bytes)
        munmap(pool->bytes - GUARD, pool->size + 2 * GUARD);
    pool->bytes = NULL;
}

tl_status pool_register(tl_agent *agent, const struct pool *pool, uint64_t offset, uint64_t size,
                        uint32_t flags, const char *name, tl_region_id *id)
{
    return tl_register(agent, (void *)(pool->address + offset), size, pool->flags | flags, name,
                       id);
}

uint32_t pool_reported_flags(const struct pool *pool)
{
    bool is_private = pool->memory == HOST || pool->memory == GPU_PRIVATE;
    return pool->flags | (is_private ? 0 : TL_REGION_SHAREABLE) |
           (pool->memory == GPU_FABRIC ? TL_REGION_FABRIC : 0);
}

void pool_fill(struct pool *pool, uint64_t seed)
{
    pool->seed = seed;
    fill_pattern(pool->bytes - GUARD, pool->size + 2 * GUARD, seed);
}

uint8_t *pool_pattern(const struct pool *pool)
{
    uint8_t *pattern = malloc(pool->size + 2 * GUARD);
    require(pattern);
    fill_pattern(pattern, pool->size + 2 * GUARD, pool->seed);
    return pattern;
}

void assert_pool_untouched(const struct pool *pool)
{
    uint8_t *pattern = pool_pattern(pool);
    assert_same_bytes(pool->bytes - GUARD, pattern, pool->size + 2 * GUARD);
    free(pattern);
}

void assert_guards_untouched(const struct pool *pool)
{
    uint8_t *pattern = pool_pattern(pool);
    assert_same_bytes(pool->bytes - GUARD, pattern, GUARD);
    assert_same_bytes(pool->bytes + pool->size, pattern + GUARD + pool->size, GUARD);
    free(pattern);
}

void pool_allow_races(const struct pool *pool)
{
#ifdef THREAD_SANITIZED
    void AnnotateBenignRaceSized(const char *file, int line, const void *start, size_t size,
                                 const char *reason);
    AnnotateBenignRaceSized(HERE, pool->bytes, pool->size, "written many times over");
#else
    (void)pool;
#endif
}

static void add_pool(struct node *node, struct pool *pool, const char *name)
{
    pool_map(pool, node->config.pool_size, node->config.placement);
    assert_ok(pool_register(node->agent, pool, 0, pool->size, 0, name, &pool->id));
}

void node_open(struct node *node, const struct config *config)
{
    *node = (struct node){.config = *config};
    assert_ok(agent_create(config->name, config->options, &node->agent));
    add_pool(node, &node->main, "main");
    add_pool(node, &node->spare, "spare");
}

void node_close(struct node *node)
{
    tl_agent_release(node->agent);
    node->agent = NULL;
    pool_unmap(&node->main);
    pool_unmap(&node->spare);
}

tl_region_id region_named(tl_peer *owner, const char *name)
{
    tl_region_info info;
    assert_ok(tl_region_find(owner, name, &info, sizeof info));
    return info.id;
}

tl_peer_info peer_info(tl_peer *peer)
{
    tl_peer_info info;
    assert_ok(tl_peer_describe(peer, &info, sizeof info));
    return info;
}

tl_transfer_info transfer_info(tl_transfer *transfer)
{
    tl_transfer_info info;
    assert_ok(tl_transfer_describe(transfer, &info, sizeof info));
    return info;
}

tl_transfer *transfer_between(tl_peer *from, tl_region_id source, uint64_t source_offset,
                              tl_peer *to, tl_region_id destination, uint64_t destination_offset,
                              uint64_t size)
{
    tl_layout *out_of, *into;
    tl_transfer *transfer;
    assert_ok(tl_layout_create(from, source, &(tl_run){source_offset, size, 0, 1}, 1, &out_of));
    assert_ok(
        tl_layout_create(to, destination, &(tl_run){destination_offset, size, 0, 1}, 1, &into));
    assert_ok(tl_transfer_create(out_of, into, &transfer));
    tl_layout_release(out_of);
    tl_layout_release(into);
    return transfer;
}

tl_status run(tl_transfer *transfer)
{
    tl_status status = tl_transfer_post(transfer);
    return status ? status : tl_transfer_wait(transfer, PATIENCE);
}

const char *assert_works(struct node *node, tl_peer *peer)
{
    tl_peer *self = tl_agent_self(node->agent);
    tl_region_info theirs;
    assert_ok(tl_region_find(peer, "spare", &theirs, sizeof theirs));
    struct pool *ours = &node->spare;
    size_t size = MIN(ours->size / 2, theirs.size);
    fill_pattern(ours->bytes, size, random_next());
    tl_transfer *write = transfer_between(self, ours->id, 0, peer, theirs.id, 0, size);
    tl_transfer *read = transfer_between(peer, theirs.id, 0, self, ours->id, size, size);
    assert_ok(run(write));
    assert_ok(run(read));
    assert_same_bytes(ours->bytes + size, ours->bytes, size);
    const char *transport = transfer_info(read).transport;
    tl_transfer_release(write);
    tl_transfer_release(read);
    return transport;
}
