/* A GPU group's host thread. It sends what the kernels publish for peers that are not mapped, hands
 * them those peers' stamps, and tells them who has died. */
#pragma once

#include "ep/group.h"

struct courier {
    tl_ep *ep; /* NULL unless it runs */
    pthread_t thread;
    atomic_bool is_stopping;
};

tl_status courier_start(struct courier *courier, tl_ep *ep);
void courier_stop(struct courier *courier);
