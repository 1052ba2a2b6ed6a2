/* An agent with two registered pools of patterned bytes: one end of a test, in any process. */
#pragma once

#include "support/check.h"

/* Unregistered bytes on both sides of a pool. The odd size leaves the pool unaligned. */
#define GUARD ((size_t)4099)
#define POOL_SIZE (3 * MIB)

/* The GPUs are the stand-in's. */
enum memory { HOST, SHAREABLE, GPU_BLOCK, GPU_CHUNKS, GPU_PRIVATE, GPU_FABRIC };

struct placement {
    enum memory memory;
    int gpu;
};

struct config {
    char name[32];
    char options[256]; /* "name=value name=value", after interfaces=lo; the last one counts */
    size_t pool_size;
    struct placement placement;
};

struct pool {
    uint8_t *bytes;   /* for the test; on a GPU, through the stand-in's back door */
    uint64_t address; /* for the agent */
    uint32_t flags;   /* to register it with */
    size_t size;
    enum memory memory;
    uint64_t seed;
    tl_region_id id;
};

struct node {
    struct config config;
    tl_agent *agent;
    struct pool main;  /* for the test itself */
    struct pool spare; /* for assert_works() */
};

struct blob {
    size_t size;
    uint8_t bytes[2048];
};

tl_status agent_create(const char *name, const char *options, tl_agent **agent);
tl_agent_info agent_info(tl_agent *agent);
uint16_t agent_port(tl_agent *agent);
struct blob agent_metadata(tl_agent *agent);
struct blob agent_partial_metadata(tl_agent *agent, tl_region_id region);

/* Waits for the next notification and compares it. */
void assert_notified(tl_agent *agent, const char *sender, const char *message);

void pool_map(struct pool *pool, size_t size, struct placement placement);
tl_status pool_register(tl_agent *agent, const struct pool *pool, uint64_t offset, uint64_t size,
                        uint32_t flags, const char *name, tl_region_id *id);
/* The flags that its regions report. */
uint32_t pool_reported_flags(const struct pool *pool);
void pool_unmap(struct pool *pool);
/* Fills the guards too. */
void pool_fill(struct pool *pool, uint64_t seed);
/* What pool_fill() wrote, from the start of the first guard. Free it. */
uint8_t *pool_pattern(const struct pool *pool);
void assert_pool_untouched(const struct pool *pool);
void assert_guards_untouched(const struct pool *pool);
/* For transfers that write the same bytes many times over, which several streams do at once. */
void pool_allow_races(const struct pool *pool);

void node_open(struct node *node, const struct config *config);
void node_close(struct node *node);

tl_region_id region_named(tl_peer *owner, const char *name);
tl_peer_info peer_info(tl_peer *peer);
tl_transfer_info transfer_info(tl_transfer *transfer);

/* An unposted transfer between two ranges. Release it. */
tl_transfer *transfer_between(tl_peer *from, tl_region_id source, uint64_t source_offset,
                              tl_peer *to, tl_region_id destination, uint64_t destination_offset,
                              uint64_t size);

/* Posts and waits. */
tl_status run(tl_transfer *transfer);

/* Writes fresh bytes to the peer's spare pool and reads them back. Returns the transport. */
const char *assert_works(struct node *node, tl_peer *peer);
