/* One rank's state in an expert-parallel group.
 *
 * `connect_lock` is held through tl_ep_connect(), and `call_lock` through each call that runs
 * steps. `link_lock` is held briefly, and guards the links, which the caller shares with a
 * connecting thread and the proxy thread. The locks nest in that order.
 */
#pragma once

#include "agent/service.h"
#include "ep/cpu/pool.h"
#include "ep/cpu/sentinel.h"
#include "ep/cpu/tuner.h"
#include "ep/steps/layout.h"

#include <towline/ep.h>

/* A pair can map each other's buffers only if both are on the host, or both on GPUs. */
enum buffer_kind { BUFFER_ON_HOST, BUFFER_ON_GPU, BUFFER_PINNED };

/* Allocates a group's memory and runs its steps, on the CPU or on a GPU. */
struct ep_backend {
    tl_status (*open)(tl_ep *ep);
    void (*close)(tl_ep *ep);
    /* With `is_for_host`, zeroed memory that the host can access too. Otherwise, for steps only. */
    tl_status (*allocate)(tl_ep *ep, size_t size, bool is_for_host, void **address);
    void (*free)(tl_ep *ep, bool is_for_host, void *address);
    /* A link's buffer, with a zeroed header. Release it only once no peer can write it, or
     * else as `is_mapped`: its pages are then left to that peer, and never used again. */
    tl_status (*acquire_buffer)(tl_ep *ep, enum buffer_kind kind, char **buffer);
    void (*release_buffer)(tl_ep *ep, enum buffer_kind kind, char *buffer, bool is_mapped);
    tl_status (*run)(tl_ep *ep, enum ep_step step, const struct ep_call *call, void *stream);
    tl_status (*await_stream)(tl_ep *ep, void *stream);
};

extern const struct ep_backend ep_cpu_backend, ep_gpu_backend;

struct tl_ep {
    tl_agent *agent;
    tl_ep_config config;
    int gpu; /* or -1 */
    /* Where the agent runs. */
    uint64_t host;
    cpu_set_t cores;
    unsigned core_count;
    const struct ep_backend *backend;
    struct ep_context context;
    void *workspace, *own_slot;
    atomic_bool is_closing;

    pthread_mutex_t call_lock;
    bool is_closed, was_interrupted;
    bool has_reported_loss;                    /* since the last call that sent anything */
    struct ep_call pending;                    /* its operation is 0 unless a receive is due */
    uint8_t requested_states[TL_EP_MAX_RANKS]; /* EP_ABSENT, EP_ACTIVE or EP_MASKED */
    atomic_int span;

    pthread_mutex_t connect_lock, link_lock;
    atomic_bool is_connecting;
    struct ep_link *links[TL_EP_MAX_RANKS];   /* by rank, as are `hellos` */
    tl_notification *hellos[TL_EP_MAX_RANKS]; /* the latest that has not been answered */
    struct ep_link *retired;  /* links that still send, or whose buffer a peer may still write */
    atomic_uint core_sharers; /* the links whose `shares_cores` is set */
    atomic_uint unmapped;     /* connected links whose messages go as transfers */

    /* For the CPU backend. */
    struct sentinel sentinel; /* its list changes under `link_lock` */
    struct ep_pool pool;
    struct tuner tuner;
    int64_t no_yield_until; /* see waiting.c */

    struct gpu_state *gpu_state;
};

/* Takes `call_lock` if the group is open. */
tl_status ep_enter(tl_ep *ep);
/* Releases `call_lock`, and returns `status`. */
tl_status ep_leave(tl_ep *ep, tl_status status);

tl_status ep_closed_error(const tl_ep *ep);
tl_status ep_check_rank(const tl_ep *ep, int rank);
tl_status ep_check_nothing_pending(const tl_ep *ep);
/* Makes a rank active, masked or absent. With `call_lock` held. */
tl_status ep_set_state(tl_ep *ep, int rank, enum ep_state state, void *stream);

/* ---- cpu/backend.c ---- */

/* The most threads that a step on the host gets now. */
unsigned ep_threads(const tl_ep *ep);

/* ---- cpu/waiting.c ---- */

void ep_publish(const struct ep_context *context, tl_u32 peer, tl_u64 sequence);
/* 0 once the peer's sequence number reaches `wanted`; otherwise the state of the lost peer. */
tl_u32 ep_await(const struct ep_context *context, tl_u32 peer, tl_u64 wanted, tl_u64 until);

/* ---- gpu/proxy.c ---- */

void ep_run_proxy(tl_ep *ep, const atomic_bool *is_stopping);

/* ---- sizes.c ---- */

tl_status ep_check_limit(const char *what, int64_t value, int64_t least, int64_t most);
/* The bytes in a message of `rows` rows. */
uint64_t ep_message_size(const tl_u32 *params, uint32_t picks, uint64_t rows);
uint64_t ep_slot_for(int experts, int max_tokens, int hidden, int top_k);
tl_status ep_divide_buffer(const tl_ep_config *config, uint64_t *slot_size);

/* ---- calls.c ---- */

#define ROW_ALIGNMENT 16 /* which only a GPU needs */

/* Defines a public call whose arguments come as a struct and its size, and which runs `work`. */
#define DEFINE_SIZED_CALL(name, work)                                              \
    tl_status name(tl_ep *ep, const name##_args *given, size_t size, void *stream) \
    {                                                                              \
        REQUIRE(ep &&given);                                                       \
        name##_args args;                                                          \
        copy_out(&args, sizeof args, given, size);                                 \
        return ep_enter(ep) ?: ep_leave(ep, work(ep, &args, stream));              \
    }

/* Fills in the routing of a call. */
tl_status ep_take_routing(const tl_ep *ep, struct ep_call *call, const tl_ep_routing *routing);
/* Refuses NULL unless `count` is 0, and an address that is not aligned. */
tl_status ep_check_array(const tl_ep *ep, const char *name, const void *array, int64_t count,
                         size_t alignment);
/* The two halves of the call, or of one of its rounds. With `call_lock` held. */
tl_status ep_run_send(tl_ep *ep, const struct ep_call *call, void *stream);
tl_status ep_run_receive(tl_ep *ep, const struct ep_call *call, void *stream);
/* Both halves, and the repeat that a call needs if it starts over. */
tl_status ep_run_whole(tl_ep *ep, const struct ep_call *call, void *stream);
/* The second attempt of a call that starts over; see ep_skip_pair(). */
struct ep_call ep_repeat_of(const struct ep_call *call);
/* The error that a CPU call's steps found, other than missed ranks. Always TL_OK on a GPU. */
tl_status ep_outcome(tl_ep *ep);

/* ---- faults.c ---- */

tl_status ep_take_fault(tl_ep *ep);
/* Reports, once, the ranks that calls have missed. */
tl_status ep_take_missed(tl_ep *ep);
/* Whether a call has missed a rank because that rank started over. */
bool ep_peer_started_over(const tl_ep *ep);
/* Describes a value of `ep_signals.missed`. */
const char *ep_cause_of_miss(tl_u64 missed);
