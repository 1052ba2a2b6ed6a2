/* An agent is its layers, put together. Only this folder sees inside it. */
#pragma once

#include "agent/service.h"
#include "exec/copy/copy.h"
#include "exec/gpu/gpu.h"
#include "exec/rdma/rdma.h"
#include "exec/store/stores.h"
#include "exec/stream/stream.h"

struct tl_agent {
    struct context context;
    struct registry registry;
    struct dispatcher dispatcher;
    struct net net;
    struct gpus gpus;

    struct stores stores;
    struct copier copier;
    struct rdma_executor rdma;
    struct gpu_executor gpu;
    struct stream_executor stream;
    struct callees callees;

    struct service *services;
    bool has_started;
};

static inline tl_agent *agent_of(const tl_peer *peer)
{
    return CONTAINER_OF(peer->context, tl_agent, context);
}

/* registration.c: deregisters what is left, once all threads have stopped. Drops the lock. */
void agent_deregister_all(tl_agent *agent);
