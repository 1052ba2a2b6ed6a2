#include "ep/rig.h"

#include "memory/device/device.h"

unsigned ranks_without_ipc, ranks_that_report_losses;
int threads_of_ranks;

void rank_open(struct rank *all, int number, bool is_on_gpu, const char *transport, int64_t timeout)
{
    struct rank *rank = &all[number];
    *rank = (struct rank){number, .all = all};
    if (is_on_gpu) {
        standin_expose(true);
        rank->arrays = (void *)(uintptr_t)standin_alloc(0, STANDIN_BLOCK, sizeof *rank->arrays, 0);
        rank->stream = standin_stream_open(0);
    } else {
        rank->arrays = allocate(sizeof *rank->arrays);
    }
    char name[32];
    snprintf(name, sizeof name, "rank-%d", number);
    tl_option options[] = {{"transports", transport},
                           {"interfaces", "lo"},
                           {"log", "error"},
                           {"gpu_ipc", ranks_without_ipc >> number & 1 ? "off" : "on"}};
    assert_ok(tl_agent_create(name, options, COUNT_OF(options), &rank->agent));
    tl_ep_config config = {number,
                           RANKS,
                           EXPERTS,
                           is_on_gpu ? TL_REGION_ON_GPU(0) : 0,
                           .timeout = timeout,
                           .allow_missing_ranks = !(ranks_that_report_losses >> number & 1),
                           .threads = threads_of_ranks};
    assert_ok(tl_ep_buffer_size(RANKS, EXPERTS, MOST_TOKENS, HIDDEN, TOP_K, &config.buffer_size));
    assert_ok(tl_ep_create(rank->agent, &config, sizeof config, &rank->ep));
}

void rank_settle(struct rank *rank)
{
    if (!rank->stream)
        return;
    struct device_event *event;
    assert_ok(device_event_open(0, &event));
    assert_ok(device_event_record(event, rank->stream));
    assert_ok(device_event_wait(event));
    device_event_close(event);
}

void rank_close(struct rank *rank)
{
    tl_ep_release(rank->ep);
    tl_agent_release(rank->agent);
    if (rank->stream) {
        standin_stream_close(rank->stream);
        standin_free((uintptr_t)rank->arrays);
    } else {
        free(rank->arrays);
    }
    rank->stream = NULL;
}

tl_ep_state state_of(struct rank *rank, int peer)
{
    tl_ep_rank_info info;
    assert_ok(tl_ep_describe_rank(rank->ep, peer, &info, sizeof info));
    return info.state;
}

static void *run_job(void *argument)
{
    struct rank *rank = argument;
    rank->job(rank);
    rank_settle(rank);
    return NULL;
}

void on_ranks(struct rank *all, unsigned members, void (*job)(struct rank *rank))
{
    for (int number = 0; number < RANKS; number++) {
        all[number].job = members >> number & 1 ? job : NULL;
    }
    for (struct rank *rank = all; rank < all + RANKS; rank++)
        require(!rank->job || !pthread_create(&rank->thread, NULL, run_job, rank));
    for (struct rank *rank = all; rank < all + RANKS; rank++)
        require(!rank->job || !pthread_join(rank->thread, NULL));
}

tl_peer *peer_of(const struct rank *rank, const struct rank *other)
{
    void *contact;
    size_t size;
    tl_peer *peer;
    assert_ok(tl_metadata_export_partial(other->agent, NULL, 0, &contact, &size));
    assert_ok(tl_peer_add(rank->agent, contact, size, &peer));
    free(contact);
    return peer;
}

static void connect_to_the_others(struct rank *rank)
{
    int numbers[RANKS];
    tl_peer *peers[RANKS];
    size_t count = 0;
    for (struct rank *other = rank->all; other < rank->all + RANKS; other++) {
        if (!other->job)
            continue;
        peers[count] = peer_of(rank, other);
        numbers[count++] = other->number;
    }
    assert_ok(tl_ep_connect(rank->ep, numbers, peers, count, &(tl_patience){PATIENCE}));
    for (size_t i = 0; i < count; i++)
        tl_peer_release(peers[i]);
    unmask_all(rank);
}

void connect_ranks(struct rank *all, unsigned members)
{
    on_ranks(all, members, connect_to_the_others);
}

void unmask_all(struct rank *rank)
{
    for (int peer = 0; peer < RANKS; peer++) {
        if (state_of(rank, peer) != TL_EP_ABSENT)
            assert_ok(tl_ep_set_masked(rank->ep, peer, false, rank->stream));
    }
}

void run_barrier(struct rank *rank)
{
    assert_ok(tl_ep_barrier(rank->ep, rank->stream));
}

void fill_inputs(struct rank *rank, uint64_t seed, int most_tokens)
{
    struct arrays *arrays = memset(rank->arrays, 0, sizeof *rank->arrays);
    random_seed(seed = seed * RANKS + (uint64_t)rank->number);
    rank->tokens = seed % 7 == 5 ? 0 : most_tokens - (int)random_below((uint64_t)most_tokens / 2);
    /* Any bits at all in the first token, and in the others, values that can be summed. */
    fill_pattern(arrays->tokens, (size_t)rank->tokens * sizeof *arrays->tokens, seed);
    for (int token = 0; token < rank->tokens; token++) {
        for (int channel = 0; token && channel < HIDDEN; channel++)
            arrays->tokens[token][channel] = (arrays->tokens[token][channel] & 0x87ff) | 0x3800;
        for (int pick = 0; pick < TOP_K; pick++) {
            arrays->experts[token][pick] = (int64_t)random_below(RANKS * EXPERTS + 1) - 1;
            arrays->weights[token][pick] = (float)random_below(1 << 24) / (1 << 24);
        }
    }
    for (int row = 0; row < EXPERTS * ROWS; row++)
        memcpy(arrays->results[row], arrays->tokens[row % MOST_TOKENS], sizeof *arrays->results);
}

static tl_ep_routing routing_of(const struct rank *rank)
{
    return (tl_ep_routing){rank->arrays->experts, TL_INT64, rank->tokens, TOP_K};
}

static tl_ep_handle handle_of(const struct rank *rank)
{
    return (tl_ep_handle){RANKS, MOST_TOKENS, HIDDEN, rank->arrays->sources, *rank->arrays->ranges};
}

tl_ep_dispatch_args dispatch_args(struct rank *rank, tl_ep_format format)
{
    struct arrays *arrays = rank->arrays;
    return (tl_ep_dispatch_args){arrays->tokens,  routing_of(rank), format,         0,
                                 handle_of(rank), arrays->rows,     arrays->scales, arrays->counts,
                                 arrays->totals,  arrays->waits};
}

tl_ep_combine_args combine_args(struct rank *rank)
{
    struct arrays *arrays = rank->arrays;
    return (tl_ep_combine_args){arrays->rows,    0,           routing_of(rank), *arrays->weights, 0,
                                handle_of(rank), arrays->sums};
}

void bf16_layer(struct rank *rank)
{
    tl_ep_dispatch_args dispatch = dispatch_args(rank, TL_EP_BF16);
    tl_ep_combine_args combine = combine_args(rank);
    assert_ok(tl_ep_dispatch(rank->ep, &dispatch, sizeof dispatch, rank->stream));
    assert_ok(tl_ep_combine(rank->ep, &combine, sizeof combine, rank->stream));
    assert_ok(tl_ep_write_mask(rank->ep, rank->arrays->mask, rank->stream));
}

/* Each format's outputs get their own part of the arrays. */
void fp8_layers(struct rank *rank)
{
    for (tl_ep_format format = TL_EP_FP8; format <= TL_EP_FP8_UE8M0; format += 2) {
        tl_ep_dispatch_args dispatch = dispatch_args(rank, format);
        dispatch.flags = TL_EP_SEND_ONLY;
        if (format == TL_EP_FP8_UE8M0) {
            dispatch.rows = rank->arrays->rows[EXPERTS * ROWS / 2];
            dispatch.scales = rank->arrays->rows[EXPERTS * ROWS];
        }
        assert_ok(tl_ep_dispatch(rank->ep, &dispatch, sizeof dispatch, rank->stream));
        assert_ok(tl_ep_receive(rank->ep, rank->stream));
    }
    tl_ep_combine_args combine = combine_args(rank);
    combine.rows = rank->arrays->results;
    combine.flags = TL_EP_SEND_ONLY;
    assert_ok(tl_ep_combine(rank->ep, &combine, sizeof combine, rank->stream));
    assert_ok(tl_ep_receive(rank->ep, rank->stream));
}

void bulk_layer(struct rank *rank)
{
    struct arrays *arrays = rank->arrays;
    tl_ep_routing routing = routing_of(rank);
    tl_ep_plan plan = {rank->tokens, EXPERTS, *arrays->is_in_rank, arrays->per_rank,
                       arrays->per_expert};
    tl_ep_bulk_handle handle = {.ends = arrays->ends, .sources = arrays->sources};
    assert_ok(tl_ep_make_plan(rank->ep, &routing, &plan, rank->stream));
    assert_ok(tl_ep_bulk_count(rank->ep, &plan, &handle, arrays->expert_counts, rank->stream));
    if (rank->leaves_after_counting) {
        for (int peer = 1; peer < RANKS; peer++)
            assert_ok(tl_ep_disconnect(rank->ep, (rank->number + peer) % RANKS, rank->stream));
        return;
    }
    tl_ep_bulk_dispatch_args dispatch = {plan,
                                         handle,
                                         arrays->tokens,
                                         sizeof *arrays->tokens,
                                         arrays->rows,
                                         .scales = arrays->tokens,
                                         .scales_per_token = 3,
                                         .token_stride = 1,
                                         .scale_stride = 200,
                                         .row_scales = arrays->scales,
                                         .routing = routing,
                                         .weights = *arrays->weights,
                                         .row_experts = arrays->row_experts,
                                         .row_weights = *arrays->row_weights};
    assert_ok(tl_ep_bulk_dispatch(rank->ep, &dispatch, sizeof dispatch, rank->stream));
    tl_ep_bulk_combine_args combine = {plan,
                                       handle,
                                       arrays->rows,
                                       HIDDEN,
                                       {NULL, arrays->results},
                                       arrays->sums,
                                       *arrays->row_weights,
                                       TOP_K,
                                       *arrays->summed_weights};
    assert_ok(tl_ep_bulk_combine(rank->ep, &combine, sizeof combine, rank->stream));
}

void assert_same_outputs(struct rank *rank, struct rank *twin)
{
    assert_ok(tl_ep_check(rank->ep));
    memcpy(twin->arrays->waits, rank->arrays->waits, sizeof twin->arrays->waits);
    assert_same_bytes(rank->arrays, twin->arrays, sizeof *rank->arrays);
}
