/* A rank's side of a group.
 *
 * `calling` is held through each call that runs steps, so those come one at a time. `linking` is
 * held for moments, and guards the links, which a thread that connects and a GPU's courier share
 * with the caller. `meeting` is held through tl_ep_connect(). They nest as: meeting, calling,
 * linking.
 */
#pragma once

#include "agent/service.h"
#include "ep/cpu/pool.h"
#include "ep/cpu/sentinel.h"
#include "ep/cpu/tuner.h"
#include "ep/steps/layout.h"

#include <towline/ep.h>

/* What a box is made of. Only two boxes of one kind, other than pinned, can be mapped. */
enum box_kind { BOX_ON_HOST, BOX_ON_GPU, BOX_PINNED };

/* Where a group's memory is, and its steps run. */
struct machine {
    tl_status (*open)(tl_ep *ep);
    void (*close)(tl_ep *ep);
    /* Memory for steps alone, whose lasting part `open` clears; or zeroed, for the host too. */
    tl_status (*allocate)(tl_ep *ep, size_t size, bool is_for_host, void **address);
    void (*free)(tl_ep *ep, bool is_for_host, void *address);
    /* A box of box_size() bytes whose head is zeroed. One that is given back is no longer mapped by
     * anyone who may write it. */
    tl_status (*take_box)(tl_ep *ep, enum box_kind kind, char **box);
    void (*give_box)(tl_ep *ep, enum box_kind kind, char *box);
    tl_status (*run)(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream);
    tl_status (*await_stream)(tl_ep *ep, void *stream);
};

extern const struct machine cpu_machine, gpu_machine;

struct tl_ep {
    tl_agent *agent;
    tl_ep_config config;
    int gpu; /* or -1 */
    /* Where the agent runs. */
    uint64_t host;
    cpu_set_t cores;
    unsigned core_count;
    const struct machine *machine;
    struct ep_site site;
    void *workspace, *own_slot;
    atomic_bool is_closing;

    pthread_mutex_t calling;
    bool is_closed, was_interrupted;
    bool has_reported_loss; /* since the last call that sent anything */
    struct ep_call pending; /* its operation is 0 unless a receive is due */
    uint8_t *wishes;        /* for each rank, the caller's: EP_ABSENT, EP_ACTIVE or EP_MASKED */
    atomic_int span;

    pthread_mutex_t meeting, linking;
    atomic_bool is_meeting;
    struct link **links;      /* by rank */
    tl_notification **hellos; /* by rank: the latest that has not been answered */
    struct link *retired;     /* those that still send, or whose box a peer may still write */
    atomic_uint neighbours;   /* the links whose `shares_cores` is set */
    atomic_uint unmapped;     /* the links that are met, and whose messages go as transfers */

    /* On the host. */
    struct sentinel sentinel; /* its signs change under `linking` */
    struct pool pool;
    struct tuner tuner;
    int64_t no_yield_until; /* see waiting.c */

    struct gpu_side *gpu_side;
};

/* Takes `calling` if the group is open. */
tl_status ep_enter(tl_ep *ep);
/* Lets go of it, and gives `status` back. */
tl_status ep_leave(tl_ep *ep, tl_status status);

tl_status ep_closed_error(const tl_ep *ep);
tl_status ep_check_rank(const tl_ep *ep, int rank);
tl_status ep_check_nothing_pending(const tl_ep *ep);
/* Makes a rank active, masked or absent. With `calling` held. */
tl_status ep_set_state(tl_ep *ep, int rank, enum ep_state state, void *stream);

/* ---- cpu/machine.c ---- */

/* The most threads that a step on the host gets now. */
unsigned ep_threads(const tl_ep *ep);

/* ---- sizes.c ---- */

tl_status ep_check_limit(const char *what, int64_t value, int64_t least, int64_t most);
/* Of one message with that many rows. */
uint64_t ep_message_size(const tl_u32 *terms, uint32_t picks, uint64_t rows);
uint64_t ep_slot_for(int experts, int max_tokens, int hidden, int top_k);
tl_status ep_divide_buffer(const tl_ep_config *config, uint64_t *slot_size);

/* ---- calls.c ---- */

#define ROW_ALIGNMENT 16 /* which only a GPU needs */

/* Fills in the routing of a call. */
tl_status ep_take_routing(const tl_ep *ep, struct ep_call *call, const tl_ep_routing *routing);
/* Refuses NULL unless `count` is 0, and an address that is not aligned. */
tl_status ep_check_array(const tl_ep *ep, const char *name, const void *array, int64_t count,
                         size_t alignment);
/* The two halves of the call, or of one of its rounds. With `calling` held. */
tl_status ep_run_send(tl_ep *ep, const struct ep_call *call, void *stream);
tl_status ep_run_receive(tl_ep *ep, const struct ep_call *call, void *stream);
/* Both halves, and the repeat that a call needs if it starts over. */
tl_status ep_run_whole(tl_ep *ep, const struct ep_call *call, void *stream);
/* The second go of a call that starts over. */
struct ep_call ep_repeat_of(const struct ep_call *call);
/* What the steps have found, if they have run by now, but for missed ranks. */
tl_status ep_outcome(tl_ep *ep);

/* ---- faults.c ---- */

tl_status ep_take_fault(tl_ep *ep);
/* Names the ranks that calls have gone without since the last time. */
tl_status ep_take_missed(tl_ep *ep);
/* Whether one of those had started over. */
bool ep_was_left_behind(const tl_ep *ep);
/* Why calls go without a rank: 1 + its state, or EP_STARTED_OVER. */
const char *ep_cause_of_miss(tl_u64 missed);
