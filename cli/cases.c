/* Rounds of random blocks. A round measures a READ, a WRITE and the ceiling in turn, so that all
 * three see the same machine, however its speed drifts. Every pass draws new blocks. */
#include "bench.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <unistd.h>

#define LEAST_ROUNDS 5
#define MOST_ROUNDS 1000
#define LATENCY_ROUNDS 10000
#define MOST_OBJECTS 256
#define ROW "%-11s %-16s %-6s %7s %10s %10s %8s %-10s %6s\n"

struct rounds {
    struct runner *runner;
    struct shape shape;
    const struct mover *ceilings[2]; /* by operation, or NULL */
    uint64_t seed;                   /* of the latest draw; every rank counts alike */
    size_t count;
    int64_t ours[2][LATENCY_ROUNDS], plain[2][MOST_ROUNDS]; /* by operation and round */
};

/* The time of a request runs from choosing the blocks in both layouts to the transfer's release. */
static tl_status transfer(struct node *node, enum operation operation, void *context)
{
    (void)context;
    return bench_requests_move(node->requests, node->request_count, operation);
}

static tl_status transfer_repeatedly(struct node *node, enum operation operation, void *context)
{
    struct rounds *rounds = context;
    tl_status status = TL_OK;
    for (size_t i = 0; i < rounds->count && !status; i++) {
        int64_t start = clock_now();
        status = bench_requests_move(node->requests, 1, operation);
        rounds->ours[operation][i] = clock_now() - start;
    }
    return status;
}

static const struct mover towline = {NULL, {transfer}};

/* Draws one end of each of the node's requests, in `pool` or else in that end's own pool. */
static tl_status draw(struct rounds *rounds, enum role role, const struct pool *pool)
{
    struct node *node = &rounds->runner->node;
    uint64_t slice = node->plan->total_size / plan_links(node->plan);
    uint64_t seed = ++rounds->seed * MAX_DEVICES + node->ours.first_link;
    slice -= slice % rounds->shape.block_size;
    tl_status status = TL_OK;
    for (size_t i = 0; i < node->request_count && !status; i++)
        status = block_list_draw(&node->requests[i].ends[role], pool ?: node_pool(node, i, role),
                                 node_slice_start(node, i, role, slice), slice, &rounds->shape,
                                 seed + i);
    return status;
}

/* Makes one end of the request a single block of as many bytes, at a random page. */
static tl_status draw_contiguous(struct rounds *rounds, enum role role)
{
    struct node *node = &rounds->runner->node;
    uint64_t size = shape_bytes(&rounds->shape);
    uint64_t places = (node->plan->total_size - size) / (4 * KIB) + 1;
    uint64_t start = random_at(++rounds->seed, 0) % places * 4 * KIB;
    return block_list_in_order(&node->requests->ends[role], node_pool(node, 0, role), start,
                               (struct step){size, 1});
}

static tl_status memory_pass(struct rounds *rounds, const struct mover *mover,
                             enum operation operation, int64_t *time)
{
    bool is_socket = mover->functions[TARGET];
    const struct pool *source = mover == &memcpy_mover ? &rounds->runner->node.spare : NULL;
    tl_status status;
    if (is_socket)
        status = draw_contiguous(rounds, INITIATOR) ?: draw_contiguous(rounds, TARGET);
    else
        status = draw(rounds, INITIATOR, NULL) ?: draw(rounds, TARGET, source);
    return status ?: runner_pass(rounds->runner, mover, operation, true, time);
}

static tl_status memory_round(struct rounds *rounds)
{
    size_t round = rounds->count;
    tl_status status =
        memory_pass(rounds, &towline, OP_READ, &rounds->ours[OP_READ][round])
            ?: memory_pass(rounds, &towline, OP_WRITE, &rounds->ours[OP_WRITE][round]);
    if (!status && *rounds->ceilings)
        status = memory_pass(rounds, *rounds->ceilings, OP_READ, &rounds->plain[OP_READ][round]);
    rounds->plain[OP_WRITE][round] = rounds->plain[OP_READ][round];
    return status;
}

/* Writes blocks of the spare pool to the store, and reads them back into the node's own pool. */
static tl_status write_and_read(struct rounds *rounds, const struct mover *const movers[2],
                                int64_t *writing, int64_t *reading)
{
    struct node *node = &rounds->runner->node;
    struct block_list *ends = node->requests->ends;
    struct step objects = {rounds->shape.block_size, shape_blocks(&rounds->shape)};
    tl_status status = node->store.fd_count
                           ? draw(rounds, TARGET, NULL)
                           : block_list_in_order(&ends[TARGET], &node->store.pool, 0, objects);
    status = status ?: draw(rounds, INITIATOR, &node->spare)
                 ?: runner_pass(rounds->runner, movers[OP_WRITE], OP_WRITE, false, writing);
    struct block_list written = ends[INITIATOR];
    ends[INITIATOR] = (struct block_list){0};
    status = status ?: draw(rounds, INITIATOR, NULL)
                 ?: runner_pass(rounds->runner, movers[OP_READ], OP_READ, false, reading)
                 ?: node_restore(node, &ends[INITIATOR], &written, movers[OP_READ]->name);
    block_list_clear(&written);
    return status;
}

static tl_status storage_round(struct rounds *rounds)
{
    size_t round = rounds->count;
    tl_status status =
        write_and_read(rounds, (const struct mover *[]){&towline, &towline},
                       &rounds->ours[OP_WRITE][round], &rounds->ours[OP_READ][round]);
    if (status || !*rounds->ceilings)
        return status;
    return write_and_read(rounds, rounds->ceilings, &rounds->plain[OP_WRITE][round],
                          &rounds->plain[OP_READ][round]);
}

/* Rank 0's clock decides how many rounds there are. */
static tl_status run_rounds(struct rounds *rounds)
{
    struct runner *runner = rounds->runner;
    int64_t end = clock_after(clock_now(), (int64_t)runner->plan.time_per_case);
    tl_status status = TL_OK;
    rounds->count = 0;
    for (bool goes_on = true; goes_on && !status;) {
        status = runner->plan.uses_store ? storage_round(rounds) : memory_round(rounds);
        rounds->count++;
        goes_on =
            rounds->count < MOST_ROUNDS && (rounds->count < LEAST_ROUNDS || clock_now() < end);
        if (!status)
            status = team_broadcast(&runner->team, &goes_on, sizeof goes_on);
    }
    for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++)
        runner->timings[operation] = timing_of(rounds->ours[operation], rounds->count);
    return status;
}

/* A collective: checks that nothing but the drawn blocks ever changed, in any rank's pool. */
static tl_status audit(struct runner *runner)
{
    const struct pool *pool = node_pool(&runner->node, 0, runner->node.ours.role);
    if (!pool_matches(pool, 0, pool->bytes, pool->size))
        return FAIL(TL_ERR_PROTOCOL, "there are WRONG BYTES outside the blocks that were moved");
    return team_allgather(&runner->team, NULL, 0, NULL);
}

tl_status scaling_job(struct runner *runner)
{
    struct rounds rounds = {runner, runner->plan.shapes[0]};
    /* The first round is not timed: it opens the streams. */
    return node_open(&runner->node, &runner->team, &runner->plan)
               ?: memory_round(&rounds)
               ?: run_rounds(&rounds)
               ?: audit(runner);
}

static const char *case_name(const struct runner *runner)
{
    return runner->plan.uses_store ? runner->node.store.spec.name : runner->plan.path.name;
}

static const char *format_time(int64_t time, char text[SIZE_TEXT])
{
    bool is_short = time < MILLISECOND;
    snprintf(text, SIZE_TEXT, "%.2f %s",
             (double)time / (double)(is_short ? MICROSECOND : MILLISECOND), is_short ? "us" : "ms");
    return text;
}

static void report_case(struct rounds *rounds, enum operation operation)
{
    struct report *report = &rounds->runner->report;
    const struct shape *shape = &rounds->shape;
    const char *path = case_name(rounds->runner), *name = operation == OP_READ ? "READ" : "WRITE";
    const char *ceiling = rounds->ceilings[operation] ? rounds->ceilings[operation]->name : NULL;
    struct timing ours = timing_of(rounds->ours[operation], rounds->count);
    double bytes = (double)shape_bytes(shape), speed = bytes / (double)ours.p50; /* GB/s */
    double plain =
        ceiling ? bytes / (double)timing_of(rounds->plain[operation], ours.rounds).p50 : 0;

    json_t *row =
        json_pack("{s:s, s:s?, s:I, s:I, s:s, s:I, s:f, s:f, s:f}", "path", path, "preset",
                  *shape->preset ? shape->preset : NULL, "block_bytes",
                  (json_int_t)shape->block_size, "blocks", (json_int_t)shape_blocks(shape),
                  "operation", name, "rounds", (json_int_t)ours.rounds, "gb_per_s", speed, "p50_us",
                  (double)ours.p50 / 1e3, "p99_us", (double)ours.p99 / 1e3);
    json_t *beside = ceiling ? json_pack("{s:s, s:f}", "name", ceiling, "gb_per_s", plain) : NULL;
    json_object_update_new(row,
                           report->format == FORMAT_CSV
                               ? json_pack("{s:s?, s:O?}", "ceiling", ceiling, "ceiling_gb_per_s",
                                           json_object_get(beside, "gb_per_s"))
                               : json_pack("{s:O?}", "ceiling", beside));
    json_decref(beside);
    report_row(report, "results", row);

    char block[SIZE_TEXT], p50[SIZE_TEXT], p99[SIZE_TEXT];
    char speed_text[SIZE_TEXT] = "-", plain_text[SIZE_TEXT] = "-", ratio[SIZE_TEXT] = "-";
    if (shape_bytes(shape) > sizeof(uint64_t))
        snprintf(speed_text, SIZE_TEXT, "%.2f", speed);
    if (ceiling) {
        snprintf(plain_text, SIZE_TEXT, "%.2f", plain);
        snprintf(ratio, SIZE_TEXT, "%.2f", speed / plain);
    }
    report_text(report, ROW, path,
                *shape->preset ? shape->preset : format_size(shape->block_size, block), name,
                speed_text, format_time(ours.p50, p50), format_time(ours.p99, p99), plain_text,
                ceiling ? ceiling : "", ratio);
}

/* Moves one draw of 8 bytes again and again. */
static tl_status measure_latency(struct rounds *rounds, enum operation operation)
{
    const struct mover repeater = {NULL, {transfer_repeatedly}, rounds};
    int64_t ignored;
    rounds->shape = (struct shape){8, 1, 1};
    /* A first few say how many fit in the time, which matters between distant hosts. */
    rounds->count = LEAST_ROUNDS;
    tl_status status = memory_pass(rounds, &repeater, operation, &ignored);
    int64_t each = MAX(timing_of(rounds->ours[operation], LEAST_ROUNDS).p50, 1);
    uint64_t fitting = rounds->runner->plan.time_per_case / 2 / (uint64_t)each;
    rounds->count = MIN(MAX(fitting, LEAST_ROUNDS), LATENCY_ROUNDS);
    if (!status && !(status = memory_pass(rounds, &repeater, operation, &ignored)))
        report_case(rounds, operation);
    return status;
}

/* Gets a path ready for its shapes, and measures its latency. */
static tl_status begin_path(struct rounds *rounds, int *socket_fd, struct mover *ceiling)
{
    struct runner *runner = rounds->runner;
    const struct plan *plan = &runner->plan;
    bool is_network = strcmp(plan->path.transport, "shm") != 0;
    tl_status status = TL_OK;
    if (is_network)
        status = socket_mover_open(runner, socket_fd, ceiling);
    else if (!runner->team.rank)
        status = node_allocate_spare(&runner->node, plan->total_size);
    /* One untimed round opens the streams, and maps shareable pages into the peer. */
    uint64_t size = plan->path.is_shareable ? plan->total_size : MIN(plan->total_size, 64 * MIB);
    rounds->shape = (struct shape){size, 1, 1};
    *rounds->ceilings = is_network ? ceiling : NULL;
    if (!status)
        status = memory_round(rounds);
    *rounds->ceilings = NULL;
    for (enum operation operation = OP_READ; operation <= OP_WRITE && !status; operation++)
        status = measure_latency(rounds, operation);
    rounds->ceilings[OP_READ] = rounds->ceilings[OP_WRITE] = is_network ? ceiling : &memcpy_mover;
    return status;
}

/* The file is as large as a pool, and is filled first, so that no round pays for allocating it. */
static tl_status begin_storage(struct node *node)
{
    const struct pool *pool = node_pool(node, 0, INITIATOR);
    return bench_store_open(&node->store, node->agent, node->plan, pool->size, pool->bytes)
               ?: node_allocate_spare(node, pool->size);
}

static tl_status fit_to_store(struct rounds *rounds, struct bench_store *store)
{
    struct shape *shape = &rounds->shape;
    /* Plain calls cannot make unaligned direct requests. */
    bool has_plain = store->fd_count && !(store->spec.is_direct && shape->block_size % page_size());
    for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++)
        rounds->ceilings[operation] = has_plain ? &file_movers[operation] : NULL;
    if (!store->fd_count)
        shape->blocks_per_layer =
            MAX(MIN(shape->blocks_per_layer, MOST_OBJECTS / shape->layers), 1);
    return bench_store_register_objects(store, NULL, shape->block_size, shape_blocks(shape));
}

tl_status cases_job(struct runner *runner)
{
    const struct plan *plan = &runner->plan;
    struct report *report = &runner->report;
    char size[SIZE_TEXT];
    if (!report->is_open) {
        report_open(report, true, "pool_bytes", json_integer((json_int_t)plan->total_size));
        report_text(report, "Random blocks in pools of %s, between %s. Times are per request.\n\n",
                    format_size(plan->total_size, size),
                    plan->uses_store ? "memory and storage" : "two processes");
        report_text(report, ROW, "Path", "Block", "Op", "GB/s", "p50", "p99", "Ceiling", "",
                    "Ratio");
    }
    report_progress(report, case_name(runner), "filling the pools");
    struct rounds rounds = {runner};
    struct mover socket_mover;
    int socket_fd = -1;
    tl_status status = node_open(&runner->node, &runner->team, plan);
    if (!status)
        status = plan->uses_store ? begin_storage(&runner->node)
                                  : begin_path(&rounds, &socket_fd, &socket_mover);
    for (size_t i = 0; i < plan->shape_count && !status; i++) {
        rounds.shape = plan->shapes[i];
        report_progress(report, case_name(runner), format_size(rounds.shape.block_size, size));
        status = plan->uses_store ? fit_to_store(&rounds, &runner->node.store) : TL_OK;
        if (!status)
            status = run_rounds(&rounds);
        for (enum operation operation = OP_READ; operation <= OP_WRITE && !status; operation++)
            report_case(&rounds, operation);
    }
    if (socket_fd >= 0)
        close(socket_fd);
    report_progress(report, case_name(runner), "checking the pools");
    return status ?: audit(runner);
}
