/* An agent's options, which never change once agent/options.c has read them. docs/configuration.md
 * lists them. */
#pragma once

#include "platform/log.h"
#include "platform/text.h"
#include "transport/builtin.h"

#include <sched.h>

#define MAX_STREAMS 8
#define MAX_LOOPS 16

enum tristate { TRISTATE_AUTO, TRISTATE_OFF, TRISTATE_ON };

/* The cluster's shared secret, which is kept only as a key inside the tls plugin. */
struct secret {
    const tl_tls *tls;
    tl_tls_key *key; /* NULL without a secret */
};

/* RDMA needs a stream beside it for control traffic, so allowing RDMA brings TCP with it. */
struct rdma_options {
    size_t libraries[RDMA_LIBRARIES]; /* allowed, as indices of rdma_names, best first */
    size_t count;
    size_t rank;    /* how many of `transports` come before RDMA */
    bool is_strict; /* TCP may carry only that control traffic */
};

struct options {
    size_t transports[MAX_TRANSPORTS]; /* allowed, as indices of known_transports, best first */
    size_t transport_count;
    bool transports_chosen;
    struct rdma_options rdma;
    char *interfaces, *advertise, *socket_dir, *metrics, *trace,
        *rdma_devices; /* NULL when unset */
    struct port_range tcp_port;
    unsigned streams; /* 0 leaves it to the number of cores */
    unsigned threads; /* likewise */
    cpu_set_t cpus;   /* empty for those of the thread that makes the agent */
    int64_t stall_timeout;
    uint64_t notification_backlog;
    unsigned gpu_share; /* percent */
    enum tristate cma, rdma_direct;
    bool gpu_ipc, encrypt;
    struct secret secret;
    enum log_level log_level;
};

static inline bool options_allow(const struct options *options, size_t transport)
{
    for (size_t i = 0; i < options->transport_count; i++) {
        if (options->transports[i] == transport)
            return true;
    }
    return false;
}
