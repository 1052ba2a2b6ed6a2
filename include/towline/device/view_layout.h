/* How a memory view lies in memory: the agreement between kernels and the library, which makes
 * views with tl_view_create(). It compiles as C, CUDA and HIP, with no other header.
 *
 * An element that is mapped is written directly. For the others, a kernel puts commands in a ring
 * in pinned host memory, and a host thread carries them out:
 *
 * 1. Add 1 to the view's `claims`. Unless that was below ring->consumed + TL_PROXY_SLOTS, take it
 *    back, and try again or give up.
 * 2. Take a ticket, by adding 1 to the view's `tickets`. They count from 0. Its slot is free.
 * 3. Fill commands[ticket % TL_PROXY_SLOTS], and release-store ticket + 1 in its `sequence`.
 *
 * The thread takes commands in the order of their tickets, so each ticket must be filled. An add
 * takes effect after every earlier command to the same peer, and never after one that failed.
 */
#ifndef TOWLINE_DEVICE_VIEW_LAYOUT_H
#define TOWLINE_DEVICE_VIEW_LAYOUT_H

typedef unsigned long long tl_u64;
typedef unsigned int tl_u32;

#define TL_PROXY_SLOTS 4096u

enum { TL_ROUTE_HOLE, TL_ROUTE_MAPPED, TL_ROUTE_PROXY };
enum { TL_PROXY_PUT = 1, TL_PROXY_ADD };

typedef struct tl_proxy_command {
    tl_u64 sequence;
    tl_u32 operation;
    tl_u32 element; /* the destination, in this view */
    tl_u64 offset;
    tl_u64 source; /* a put's: an address in the agent's registered memory */
    tl_u64 amount; /* a put's size, or what to add */
    tl_u64 reserved[3];
} tl_proxy_command;

/* The host writes these with release stores, `failed` before `ended`. */
typedef struct tl_proxy_progress {
    tl_u64 ended;  /* every command to this element with a lower ticket has ended */
    tl_u64 failed; /* 0, or 1 + the ticket of the first that failed; all later ones fail too */
} tl_proxy_progress;

typedef struct tl_proxy_ring {
    tl_u64 consumed; /* the host's: the slots of lower tickets are free */
    tl_u64 reserved[15];
    tl_proxy_command commands[TL_PROXY_SLOTS];
} tl_proxy_ring;

typedef struct tl_view_element {
    tl_u64 address; /* on the view's GPU, if it is mapped; else 0 */
    tl_u64 size;
    tl_u32 route;
    tl_u32 reserved;
} tl_view_element;

/* In the memory of the view's GPU. Only the last two ever change, and they start at 0. */
typedef struct tl_device_view {
    tl_u64 count;
    const tl_view_element *elements;
    tl_proxy_ring *ring;         /* these two are null unless some element needs the proxy */
    tl_proxy_progress *progress; /* one for each element, in pinned host memory */
    tl_u64 tickets;
    tl_u64 claims;
} tl_device_view;

#endif
