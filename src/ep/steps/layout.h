/* What the steps of a call, the host's code and a peer agree on. It compiles as C, CUDA and HIP.
 *
 * In each call, a rank sends every active peer one message and receives one from it. A pair shares
 * no memory with any other pair, and has two slots each way, used in turn: nobody can begin message
 * n + 2 before receiving n + 1, which its peer sent after reading n.
 */
#pragma once

#include <towline/device/view_layout.h>

#ifdef __CUDACC__
#define EP_SHARED static inline __host__ __device__
#elif defined(__HIP__)
#define EP_SHARED static inline __device__
#else
#define EP_SHARED static inline
#endif

/* ---- Sequence numbers ----
 *
 * A rank tells a peer everything through one word that only grows: an epoch, the number of its
 * latest message in that epoch, and whether it is being held up by a third rank. Giving up on a
 * peer starts a new epoch. Neither writes a slot in it until the other has reached it too, so a
 * late reader or writer of the old one does no harm.
 */

#define EP_DELAYED 1ull
#define EP_NEXT_MESSAGE 2ull
#define EP_NEXT_EPOCH (1ull << 40)

EP_SHARED tl_u64 ep_epoch_start(tl_u64 sequence)
{
    return sequence & ~(EP_NEXT_EPOCH - 1);
}

EP_SHARED tl_u32 ep_slot_of(tl_u64 sequence)
{
    return sequence >> 1 & 1;
}

/* ---- Messages: a header, a count for each local expert, the rows' records, then their data ----
 */

enum ep_operation {
    EP_NO_OPERATION,
    EP_BARRIER,
    EP_DISPATCH,
    EP_COMBINE,
    EP_BULK_COUNT,
    EP_BULK_DISPATCH,
    EP_BULK_COMBINE
};

enum ep_format { EP_PLAIN, EP_FP8, EP_FP8_ROUNDED, EP_FP8_UE8M0 };

/* What the two ranks of a call must have in common. */
enum ep_param {
    EP_OPERATION,
    EP_FORMAT,
    EP_ROW_SIZE, /* in bytes, before quantising */
    EP_SCALES,   /* words in a row */
    EP_MAX_TOKENS,
    EP_BULK_TOP_K,
    EP_EXPERTS,
    EP_PARAMS
};

struct ep_header {
    tl_u32 params[EP_PARAMS];
    tl_u32 rows, picks; /* picks in each row */
    tl_u32 is_last;     /* of the sender's rounds */
    tl_u32 tokens, total;
    tl_u32 starts_over;
    tl_u32 reserved[3];
};

/* A row's picks follow its record, and its scales its data. Records lie together, because one block
 * goes through them all. */
struct ep_record {
    tl_u32 token, reserved;
};

struct ep_pick {
    int expert;    /* the local number at the receiver, or -1 */
    tl_u32 detail; /* its index among the sender's rows for that expert, or a weight's bits */
};

#define EP_GROUP 128u   /* channels that share a scale */
#define EP_WINDOW 1024u /* the most tokens in one round of a high-throughput call */
#define EP_BIASES 2u

EP_SHARED tl_u32 ep_padded(tl_u32 size)
{
    return (size + 63) & ~63u;
}

EP_SHARED tl_u32 ep_rows_offset(tl_u32 experts)
{
    return ep_padded((tl_u32)sizeof(struct ep_header) + 4 * experts);
}

EP_SHARED tl_u32 ep_record_stride(tl_u32 picks)
{
    return (tl_u32)(sizeof(struct ep_record) + picks * sizeof(struct ep_pick));
}

EP_SHARED tl_u32 ep_data_size(const tl_u32 *params)
{
    return params[EP_FORMAT] == EP_PLAIN ? params[EP_ROW_SIZE] : params[EP_ROW_SIZE] / 2;
}

EP_SHARED tl_u32 ep_data_stride(const tl_u32 *params)
{
    return ep_padded(ep_data_size(params) + 4 * params[EP_SCALES]);
}

/* The most that a row adds to a message. */
EP_SHARED tl_u32 ep_row_room(const tl_u32 *params, tl_u32 picks)
{
    return ep_padded(ep_record_stride(picks)) + ep_data_stride(params);
}

/* ---- A rank's own state ---- */

/* As tl_ep_state. */
enum ep_state {
    EP_ABSENT,
    EP_ACTIVE,
    EP_MASKED,
    EP_TIMED_OUT,
    EP_GAVE_UP,
    EP_OUT_OF_STEP,
    EP_INTERRUPTED,
    EP_LEFT,
    EP_DEAD
};

/* Where a pair's messages and sequence numbers lie. */
struct ep_route {
    char *out[2];
    const char *in[2];
    tl_u64 *out_word;
    const tl_u64 *in_word;
};

/* A peer's state. Only steps touch it, so a replayed graph sees the current membership. */
struct ep_pair {
    struct ep_route route;
    tl_u64 sequence; /* ours, without EP_DELAYED */
    tl_u32 state;
    tl_u32 is_known_missing; /* the caller knows that calls go without this peer */
    /* The rest describes the current call. */
    tl_u32 loss;    /* 0, or the state that it is about to get */
    char *outgoing; /* null unless it takes part */
    tl_u32 rows_out;
    const char *incoming; /* null unless its message was accepted */
    tl_u32 rows_in, picks_in;
    tl_u32 rows_before, rows_so_far, is_done; /* across the rounds of a call */
    tl_u32 is_skipped; /* its message was for another call; see ep_skip_pair() */
};

/* Per-rank words that both the host and the steps access. */
struct ep_signals {
    tl_u64 in_word; /* this and `out_word` serve only an unmapped peer */
    tl_u64 gone;    /* 0, EP_LEFT or EP_DEAD */
    tl_u64 reserved[6];
    tl_u64 out_word;
    tl_u64 sizes[2]; /* of the message in each outgoing slot */
    tl_u64 state;
    tl_u64 tokens, total; /* from the latest count */
    tl_u64 missed;        /* 0, or why a call went without it: 1 + its state, or EP_STARTED_OVER */
    tl_u64 spare;
};

#define EP_STARTED_OVER (EP_DEAD + 2)

/* An error is one word, so that it is never seen half written. */
enum ep_fault {
    EP_NO_SUCH_EXPERT = EP_PARAMS + 1, /* below it, 1 + the term that differs */
    EP_BAD_HANDLE,
    EP_DAMAGED,
    EP_ROW_MISSING
};

#define EP_FAULT_MOST 0xffffffull

struct ep_context {
    tl_u32 rank, ranks;
    tl_u64 timeout, slot_size;
    tl_u32 most_rows; /* in any message */
    tl_u32 allow_missing_ranks;
    struct ep_signals *signals;
    tl_u64 *fault;
    tl_u64 *has_missed;    /* whether any rank's `missed` may be set */
    tl_u32 *expert_counts; /* for the host, from the latest count */
    void *group;           /* for steps that run on the host */

    struct ep_pair *pairs;
    tl_u64 *blocks_done, *must_repeat;
    tl_u32 *starts;        /* [ranks + 1]: each pair's first among the rows that a step moves */
    tl_u32 *origins;       /* [ranks][most_rows]: which row of the input each outgoing one is */
    tl_u32 *expert_starts; /* [ranks][experts] */
    tl_u64 *bitmaps;       /* see marks.h */
    const char **addends;  /* [tokens][columns]: the rows to sum */
    char *kept_tokens;     /* a copy of the input, to repeat a send-only dispatch */
};

/* The one argument of every step. A field that a call has no use for is zero. */
struct ep_call {
    struct ep_context context;
    tl_u32 params[EP_PARAMS];
    tl_u32 ranks; /* ranks from this number up take no part */
    tl_u32 picks;
    tl_u32 keeps_own_rows;         /* they are read from the input, not sent */
    tl_u32 starts_over, is_repeat; /* see ep_skip_pair() */

    /* A round covers `tokens` tokens from `first`, of a window of that many. */
    tl_u32 first, tokens, window, is_last, is_final;
    const char *input;
    tl_u64 input_stride;
    const void *experts;
    tl_u32 top_k, has_wide_experts;
    const float *weights;
    const tl_u32 *input_scales;
    long long token_stride, scale_stride;
    const char *bias, *second_bias;

    int *sources;
    long long *ranges;
    unsigned char *is_in_rank;
    int *per_rank, *per_expert, *ends;
    tl_u32 rows; /* in a high-throughput handle */

    char *output;
    tl_u32 *output_scales;
    void *output_experts;
    float *output_weights;
    int *counts, *totals;
    long long *waits;

    /* For a change of membership. */
    tl_u32 peer, state;
    struct ep_route route;
};

/* X(name, whether a block serves a rank; otherwise a warp serves part of a row) */
#define EP_STEPS(X)          \
    X(set_state, 1)          \
    X(write_mask, 1)         \
    X(make_plan, 1)          \
    X(keep_tokens, 0)        \
    X(open_barrier, 1)       \
    X(open_dispatch, 1)      \
    X(open_combine, 1)       \
    X(open_count, 1)         \
    X(open_bulk_dispatch, 1) \
    X(open_bulk_combine, 1)  \
    X(send, 0)               \
    X(recv_barrier, 1)       \
    X(recv_dispatch, 1)      \
    X(recv_combine, 1)       \
    X(recv_count, 1)         \
    X(recv_bulk_dispatch, 1) \
    X(recv_bulk_combine, 1)  \
    X(unpack, 0)             \
    X(bulk_unpack, 0)        \
    X(sum, 0)

#define EP_STEP_NUMBER(name, ...) EP_STEP_##name,
enum ep_step { EP_STEPS(EP_STEP_NUMBER) EP_STEP_COUNT };

#define EP_THREADS 256u
#define EP_MOST_THREADS 1024u /* in a block that serves a rank */
#define EP_BLOCKS_PER_MULTIPROCESSOR                             \
    3u /* of the other steps, whose registers are bounded to fit \
        */
