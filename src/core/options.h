/* An agent's options, from the caller and the environment. docs/configuration.md lists them. */
#pragma once

#include "core/secret.h"
#include "platform/log.h"

#include <towline/plugin.h>

#define MAX_TRANSPORTS 2
#define MAX_STREAMS 8

extern const tl_transport *const known_transports[MAX_TRANSPORTS]; /* fastest first */

struct options {
    size_t transports[MAX_TRANSPORTS]; /* allowed, as indices of known_transports, best first */
    size_t transport_count;
    bool transports_chosen;
    char *interfaces, *advertise, *socket_dir, *metrics, *rdma_devices; /* NULL when unset */
    uint16_t tcp_port;
    unsigned streams; /* 0 leaves it to the number of cores */
    int64_t stall_timeout;
    uint64_t notification_backlog;
    unsigned gpu_share; /* percent */
    bool gpu_ipc, encrypt;
    struct secret secret;
    enum log_level log_level;
};

/* Free the options afterwards, whether or not this fails. */
tl_status options_load(struct options *options, const tl_option *given, size_t count);
void options_free(struct options *options);

bool options_allow(const struct options *options, size_t transport);
