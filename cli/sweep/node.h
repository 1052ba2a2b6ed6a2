/* One process's agent and buffers, and its way to the other end of each of its links. */
#pragma once

#include "sweep/store.h"
#include "sweep/team.h"

/* A device's memory. Only our own devices have a pool or a GPU address. */
struct buffer {
    tl_peer *owner;
    tl_region_id region;
    struct pool pool;
    uint64_t on_gpu;
};

struct node {
    const struct plan *plan;
    struct post post;
    tl_agent *agent;
    struct buffer buffers[2][MAX_DEVICES]; /* by role and device */
    struct staging staging;
    struct sweep_store store;
    tl_peer *peers[MAX_RANKS];

    struct stream *streams; /* of our links, in this step */
    size_t stream_count;
    struct block *blocks;
};

/* Every rank calls this. Close the node afterwards, even if it fails. */
tl_status node_open(struct node *node, struct team *team, const struct sweep_options *options);
void node_close(struct node *node);

/* The far end of an initiator's first link. */
tl_peer *node_first_target(const struct node *node);

/* Lays out the streams, and fills the ends that are ours. */
tl_status node_begin_step(struct node *node, struct step step);

/* Checks the destinations that are ours, and restores them. */
tl_status node_settle(struct node *node);
