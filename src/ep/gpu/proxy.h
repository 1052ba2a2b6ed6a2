/* A GPU group's proxy thread. It sends the kernels' messages to unmapped peers, and passes those
 * peers' sequence numbers and deaths to the kernels. */
#pragma once

#include "ep/group.h"

struct ep_proxy {
    tl_ep *ep; /* NULL unless it runs */
    pthread_t thread;
    atomic_bool is_stopping;
};

tl_status ep_proxy_start(struct ep_proxy *proxy, tl_ep *ep);
void ep_proxy_stop(struct ep_proxy *proxy);
