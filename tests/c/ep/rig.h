/* Ranks as threads of this process, so that a sanitizer sees both ends, and calls on random inputs.
 */
#pragma once

#include "standin/control.h"
#include "support/check.h"

#include <pthread.h>
#include <towline/ep.h>

#define RANKS 3
#define EXPERTS 3
#define MOST_TOKENS 34
#define HIDDEN 2560 /* more than one tile */
#define TOP_K 4
#define ROWS (RANKS * MOST_TOKENS)
#define BULK_TOKENS 150 /* several rounds */

/* Everything that a rank's calls read or write. */
struct arrays {
    _Alignas(16) uint16_t tokens[BULK_TOKENS][HIDDEN];
    uint16_t rows[EXPERTS * BULK_TOKENS][HIDDEN], results[EXPERTS * ROWS][HIDDEN];
    uint16_t sums[BULK_TOKENS][HIDDEN];
    int64_t experts[BULK_TOKENS][TOP_K], row_experts[RANKS * BULK_TOKENS][TOP_K];
    int64_t ranges[EXPERTS][RANKS], waits[RANKS];
    float weights[BULK_TOKENS][TOP_K], row_weights[RANKS * BULK_TOKENS][TOP_K];
    float summed_weights[BULK_TOKENS][TOP_K];
    uint32_t scales[EXPERTS * ROWS * HIDDEN / 128];
    int32_t sources[RANKS * BULK_TOKENS], counts[EXPERTS], totals[EXPERTS], mask[RANKS];
    int32_t per_rank[RANKS], per_expert[RANKS * EXPERTS], ends[RANKS], expert_counts[EXPERTS];
    uint8_t is_in_rank[BULK_TOKENS][RANKS];
};

struct rank {
    int number, tokens;
    bool leaves_after_counting;
    tl_agent *agent;
    tl_ep *ep;
    void *stream; /* NULL on the host */
    struct arrays *arrays;
    struct rank *all;
    pthread_t thread;
    void (*job)(struct rank *rank);
};

/* For the ranks that are opened next. In the first two, a bit stands for each. */
extern unsigned ranks_without_ipc, ranks_that_report_losses;
extern int threads_of_ranks;

void rank_open(struct rank *all, int number, bool is_on_gpu, const char *transport,
               int64_t timeout);
/* Waits for its stream. */
void rank_settle(struct rank *rank);
void rank_close(struct rank *rank);
tl_ep_state state_of(struct rank *rank, int peer);

/* Runs the job on the ranks whose bits are set, each on a thread, and waits for their streams. */
void on_ranks(struct rank *all, unsigned members, void (*job)(struct rank *rank));
tl_peer *peer_of(const struct rank *rank, const struct rank *other);
void connect_ranks(struct rank *all, unsigned members);

/* New inputs, which depend on the seed and the rank's number alone; and cleared outputs. */
void fill_inputs(struct rank *rank, uint64_t seed, int most_tokens);
tl_ep_dispatch_args dispatch_args(struct rank *rank, tl_ep_format format);
tl_ep_combine_args combine_args(struct rank *rank);

/* Jobs. */
void bf16_layer(struct rank *rank);
void fp8_layers(struct rank *rank);
void bulk_layer(struct rank *rank);
void run_barrier(struct rank *rank);
void unmask_all(struct rank *rank);

void assert_same_outputs(struct rank *rank, struct rank *twin);
