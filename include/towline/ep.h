/* Expert parallelism: sending tokens to the ranks that hold their experts, and summing what comes
 * back, while ranks join, leave and die. docs/experts.md has the rules and the numerics.
 *
 * Expert e lives on rank e / experts, where `experts` is each rank's number. Ranks that are active
 * for each other make the same calls in the same order.
 *
 * A rank that is lost is masked. The first dispatch or combine that goes without its experts, or
 * that has tokens for a rank that was never connected, gives TL_ERR_DISCONNECTED. With
 * TL_EP_SEND_ONLY, tl_ep_receive() gives it; on a GPU, the first call or tl_ep_check() after the
 * kernels have found it. Whichever call gives that error has happened, and its outputs are exact
 * over the other ranks. The caller may go on with them, or drop the rest of the layer.
 *
 * A group's arrays are all in host memory, or all on its GPU. On the host a call returns when it is
 * done, and ignores `stream`. On a GPU it queues kernels in `stream`, and can be captured in a
 * graph; its calls must run one after another there, and arrays of rows are 16-byte aligned.
 *
 * The conventions of towline.h hold. Arrays are contiguous unless a stride is given.
 */
#ifndef TOWLINE_EP_H
#define TOWLINE_EP_H

#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TL_EP_MAX_RANKS 4096
#define TL_EP_MAX_EXPERTS 1024 /* per rank */
#define TL_EP_MAX_TOP_K 32
#define TL_EP_MAX_TOKENS 16384 /* per rank, in a low-latency call */
#define TL_EP_MAX_HIDDEN (1 << 20)
#define TL_EP_MAX_THREADS 64

typedef struct tl_ep tl_ep;

/* ---- Groups ---- */

typedef struct tl_ep_config {
    int rank, ranks; /* `ranks` is the most that there will ever be */
    int experts;
    uint32_t memory;      /* 0 for the host, or TL_REGION_ON_GPU(number) */
    uint64_t buffer_size; /* for all peers together; equal on all ranks */
    int64_t timeout;      /* after which a rank that has not answered is masked; not TL_FOREVER */
    /* May be NULL. Asked at least every 50 ms while a call waits on the host. Anything but 0 masks
     * the ranks that have not answered, and ends the call with TL_ERR_CANCELLED. */
    int (*is_interrupted)(void *argument);
    void *argument;
    int allow_missing_ranks; /* going without a rank is then no error */
    /* The most threads that share a large call on the host, the caller's included. 0 divides the
     * agent's cores among the connected ranks that run on them, and takes up to 8. */
    int threads;
} tl_ep_config;

/* The buffer that low-latency calls up to these sizes need. Errors: TL_ERR_LIMIT. */
TL_API tl_status tl_ep_buffer_size(int ranks, int experts, int max_tokens, int hidden, int top_k,
                                   uint64_t *size);

/* Only its own rank is active at first. The group takes all of the agent's notifications, so give
 * it an agent of its own. Errors: TL_ERR_LIMIT, TL_ERR_UNSUPPORTED. */
TL_API tl_status tl_ep_create(tl_agent *agent, const tl_ep_config *config, size_t config_size,
                              tl_ep **ep);

/* Interrupts other threads' calls, lets its last messages arrive, and tells its peers that it has
 * left. Its kernels must have ended. Close it before its agent. Closing again does nothing. */
TL_API void tl_ep_close(tl_ep *ep);

/* Closes the group and gives up the handle. */
TL_API void tl_ep_release(tl_ep *ep);

/* ---- Membership ---- */

typedef enum tl_ep_state {
    TL_EP_ABSENT, /* not connected */
    TL_EP_ACTIVE,
    TL_EP_MASKED, /* by the caller, or connected and never unmasked */
    /* The next four states end once both ranks have unmasked each other. */
    TL_EP_TIMED_OUT,
    TL_EP_GAVE_UP,     /* it has given up on this rank */
    TL_EP_OUT_OF_STEP, /* it made another kind of call */
    TL_EP_INTERRUPTED,
    /* A rank in the last two states has to be disconnected, and connected again. */
    TL_EP_LEFT,
    TL_EP_DEAD /* or the link to it was lost */
} tl_ep_state;

typedef struct tl_ep_rank_info {
    tl_ep_state state;     /* on a GPU, as far as the kernels have got */
    const char *transport; /* "self", "mapped", or what carries its messages; NULL if absent */
} tl_ep_rank_info;

/* Connects to ranks that make the same call and name this one, and leaves them masked. It may run
 * beside any other call. A peer is the rank's agent; it may be NULL, or a dead one, if that rank
 * has ours. Ranks that are connected already are skipped, and those that did connect stay connected
 * after an error. Errors: TL_ERR_UNREACHABLE, TL_ERR_INVALID if their configurations differ,
 * TL_ERR_BUSY for a rank that is dead or has left, TL_ERR_CANCELLED. */
TL_API tl_status tl_ep_connect(tl_ep *ep, const int *ranks, tl_peer *const *peers, size_t count,
                               const tl_patience *patience);

/* Needs nothing from that rank. Waits for `stream`, which must follow all earlier calls. Errors:
 * TL_ERR_NOT_FOUND, TL_ERR_BUSY while a receive from that rank is pending. */
TL_API tl_status tl_ep_disconnect(tl_ep *ep, int rank, void *stream);

/* Calls neither send to a masked rank nor wait for it, so mask at both ends between the same calls.
 * Going without a rank that the caller has masked or disconnected is no error.
 * Errors: TL_ERR_NOT_FOUND for unmasking an absent rank, TL_ERR_BUSY while a receive is pending. */
TL_API tl_status tl_ep_set_masked(tl_ep *ep, int rank, int is_masked, void *stream);

/* For each rank, 0 if it is active and 1 if not. */
TL_API tl_status tl_ep_write_mask(tl_ep *ep, int32_t *mask, void *stream);

TL_API tl_status tl_ep_describe_rank(tl_ep *ep, int rank, tl_ep_rank_info *info, size_t info_size);

/* One more than the highest rank that the caller has unmasked. Losing a rank does not change it. */
TL_API int tl_ep_span(const tl_ep *ep);

/* ---- Low-latency calls ----
 *
 * Errors: TL_ERR_RANGE for an expert that does not exist, TL_ERR_LIMIT if the buffer is too small,
 * TL_ERR_BUSY while a receive is pending, TL_ERR_INVALID if ranks disagree on sizes. That last call
 * has happened, without those ranks' rows. What only a kernel can find is reported by
 * tl_ep_check(); it treats an expert that does not exist as unused.
 */

enum { TL_EP_SEND_ONLY = 1 /* the inputs are free on return; tl_ep_receive() does the rest */ };

typedef enum tl_ep_format {
    TL_EP_BF16,
    TL_EP_FP8,         /* E4M3, with a float scale for each 128 channels */
    TL_EP_FP8_ROUNDED, /* the scales are powers of two */
    TL_EP_FP8_UE8M0    /* and only their exponents are stored, four to a word */
} tl_ep_format;

/* Each token's experts, [tokens][top_k]. A negative one is unused. */
typedef struct tl_ep_routing {
    const void *experts;
    tl_index_type type; /* TL_INT32 or TL_INT64 */
    int tokens, top_k;
} tl_ep_routing;

/* Which rows each local expert got: by source rank, then by token. N is ranks * max_tokens. */
typedef struct tl_ep_handle {
    int ranks; /* from tl_ep_span() up to the configured number */
    int max_tokens, hidden;
    int32_t *sources; /* [experts][N]: the token's number at its own rank */
    int64_t *ranges;  /* [experts][ranks]: first row << 32 | rows */
} tl_ep_handle;

typedef struct tl_ep_dispatch_args {
    const void *tokens; /* bf16 [tokens][hidden] */
    tl_ep_routing routing;
    tl_ep_format format;
    uint32_t flags;
    tl_ep_handle handle; /* its arrays are filled in */
    void *rows;          /* [experts][N][hidden] */
    void *scales;        /* for FP8: float [experts][hidden / 128][N], or words for 512 */
    int32_t *counts;     /* [experts]: how many rows are valid */
    int32_t *totals;     /* NULL, or [experts], to add the counts to */
    int64_t *waits;      /* NULL, or [ranks], to add the nanoseconds waited for each */
} tl_ep_dispatch_args;

typedef struct tl_ep_combine_args {
    const void *rows;      /* bf16 [experts][N][hidden], in dispatch's order */
    uint64_t row_stride;   /* in bytes; 0 if there are no gaps */
    tl_ep_routing routing; /* as it was dispatched */
    const float *weights;  /* [tokens][top_k] */
    uint32_t flags;
    tl_ep_handle handle;
    void *sums; /* bf16 [tokens][hidden] */
    int64_t *waits;
} tl_ep_combine_args;

TL_API tl_status tl_ep_dispatch(tl_ep *ep, const tl_ep_dispatch_args *args, size_t args_size,
                                void *stream);
TL_API tl_status tl_ep_combine(tl_ep *ep, const tl_ep_combine_args *args, size_t args_size,
                               void *stream);

/* Ends a call that had TL_EP_SEND_ONLY. Only its tokens or rows may have changed meanwhile. */
TL_API tl_status tl_ep_receive(tl_ep *ep, void *stream);

/* Waits for every active rank. A rank lost here is reported by the next dispatch or combine. */
TL_API tl_status tl_ep_barrier(tl_ep *ep, void *stream);

/* Gives, once, the latest error that the kernels have found so far. Never waits. */
TL_API tl_status tl_ep_check(tl_ep *ep);

/* As tl_ep_check(), but leaves missing ranks to the next call. It suits a caller that skips a call
 * after an error, which on a loss would put it out of step with its peers. */
TL_API tl_status tl_ep_check_misuse(tl_ep *ep);

/* ---- High-throughput calls: any number of tokens, and one row for each token that comes ---- */

/* Where tokens go. */
typedef struct tl_ep_plan {
    int tokens;
    int experts;         /* per rank, which may differ from the configured number */
    uint8_t *is_in_rank; /* [tokens][ranks], with the configured number of ranks */
    int32_t *per_rank;   /* [ranks] */
    int32_t *per_expert; /* [ranks * experts] */
} tl_ep_plan;

/* Which rows came: by source rank, then by token. */
typedef struct tl_ep_bulk_handle {
    int rows;
    int most_tokens;  /* at any rank */
    int32_t *ends;    /* [ranks]: the row after each one's last */
    int32_t *sources; /* [rows] */
} tl_ep_bulk_handle;

typedef struct tl_ep_bulk_dispatch_args {
    tl_ep_plan plan;          /* its counts are not used */
    tl_ep_bulk_handle handle; /* `sources` is filled in */
    const void *tokens;
    uint64_t row_size; /* in bytes, a multiple of 16 */
    void *rows;
    /* Optional: 32-bit scales. The strides are in words, and those that arrive have no gaps. */
    const void *scales;
    int scales_per_token;
    int64_t token_stride, scale_stride;
    void *row_scales;
    /* Optional. Experts arrive as local numbers; others' arrive as -1, with a weight of 0. */
    tl_ep_routing routing;
    const float *weights;
    void *row_experts;
    float *row_weights;
} tl_ep_bulk_dispatch_args;

typedef struct tl_ep_bulk_combine_args {
    tl_ep_plan plan;
    tl_ep_bulk_handle handle;
    const void *rows; /* bf16 [rows][hidden], with a hidden size that is a multiple of 8 */
    int hidden;
    const void *biases[2]; /* NULL, or bf16 [tokens][hidden] */
    void *sums;            /* the biases, then each rank's row, with no weights */
    /* Optional: [rows][top_k], which are summed alongside into [tokens][top_k]. */
    const float *row_weights;
    int top_k;
    float *weights;
} tl_ep_bulk_combine_args;

/* Fills the plan's arrays. It involves no other rank. */
TL_API tl_status tl_ep_make_plan(tl_ep *ep, const tl_ep_routing *routing, const tl_ep_plan *plan,
                                 void *stream);

/* Learns what will come, and fills in all of the handle but `sources`. `per_expert` is in host
 * memory, and gets each local expert's selections. It waits for `stream`, so cannot be captured. */
TL_API tl_status tl_ep_bulk_count(tl_ep *ep, const tl_ep_plan *plan, tl_ep_bulk_handle *handle,
                                  int32_t *per_expert, void *stream);

/* A handle serves any number of calls. Rows that it counts and that a lost rank has not sent are
 * zeros, whose experts and source are -1. */
TL_API tl_status tl_ep_bulk_dispatch(tl_ep *ep, const tl_ep_bulk_dispatch_args *args,
                                     size_t args_size, void *stream);
TL_API tl_status tl_ep_bulk_combine(tl_ep *ep, const tl_ep_bulk_combine_args *args,
                                    size_t args_size, void *stream);

#ifdef __cplusplus
}
#endif

#endif
