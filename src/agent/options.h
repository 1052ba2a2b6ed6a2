/* An agent's options, from the caller and the environment. docs/configuration.md lists them. */
#pragma once

#include "agent/secret.h"
#include "platform/log.h"

#include <sched.h>
#include <towline/plugin.h>

#define MAX_TRANSPORTS 2
#define RDMA_LIBRARIES 2
#define MAX_STREAMS 8
#define MAX_LOOPS 16

extern const tl_transport *const known_transports[MAX_TRANSPORTS]; /* fastest first */

extern const char *const rdma_names[RDMA_LIBRARIES];

/* RDMA is no transport of its own: it rides on a link of one, so allowing it brings TCP with it. */
struct rdma_options {
    size_t libraries[RDMA_LIBRARIES]; /* allowed, as indices of rdma_names, best first */
    size_t count;
    size_t rank;    /* how many of `transports` come before it */
    bool is_strict; /* TCP is there for that alone */
};

struct options {
    size_t transports[MAX_TRANSPORTS]; /* allowed, as indices of known_transports, best first */
    size_t transport_count;
    bool transports_chosen;
    struct rdma_options rdma;
    char *interfaces, *advertise, *socket_dir, *metrics, *rdma_devices; /* NULL when unset */
    uint16_t tcp_port;
    unsigned streams; /* 0 leaves it to the number of cores */
    unsigned threads; /* likewise */
    cpu_set_t cpus;   /* empty for those of the thread that makes the agent */
    int64_t stall_timeout;
    uint64_t notification_backlog;
    unsigned gpu_share; /* percent */
    enum cma { CMA_AUTO, CMA_OFF, CMA_ON } cma;
    bool gpu_ipc, encrypt;
    struct secret secret;
    enum log_level log_level;
};

/* Free the options afterwards, whether or not this fails. */
tl_status options_load(struct options *options, const tl_option *given, size_t count);
void options_free(struct options *options);

bool options_allow(const struct options *options, size_t transport);
/* Whether RDMA comes before that allowed transport. */
bool options_prefer_rdma(const struct options *options, const tl_transport *transport);
