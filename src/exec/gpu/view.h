/* A view's elements as the host knows them. towline/device/view_layout.h has the kernels' side. */
#pragma once

#include "exec/gpu/gpu.h"

#include <towline/device/view_layout.h>

struct view_peer {
    struct view_peer *next;
    tl_peer *owner;
    struct borrower *borrower; /* NULL if nothing of it is mapped */
    bool has_fabric;           /* some element has fabric handles */
    bool is_proxied; /* all or none of its elements are, so that an add follows its puts */
};

struct view_element {
    struct view_peer *peer; /* NULL for a hole */
    struct piece piece;
    uint64_t offset; /* in its region */
    int gpu;
};

struct tl_view {
    struct context *context;
    struct gpus *gpus;
    struct view_peer *peers;
    struct view_element *elements;
    struct proxy *proxy;
    tl_view_info info;
};

/* tl_view_create(). */
tl_status view_create(struct gpus *gpus, int gpu, tl_layout *const *layouts, size_t count,
                      tl_view **view);

/* proxy.c: carries out the commands for elements that are not mapped. */

/* Fills in the ring and the progress of `shared`. */
tl_status proxy_start(tl_view *view, tl_device_view *shared);
void proxy_stop(struct proxy *proxy);
