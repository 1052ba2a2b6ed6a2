#include "transfer/counters.h"

#include "transfer/transfer.h"

#define SWEEP_INTERVAL_SECONDS 300
#define RECENT_BITS 7

/* The first three are the kinds of transfer. */
enum operation { NOTIFY = TRANSFER_COPY + 1, SERVED_READ, SERVED_WRITE, OPERATIONS };

struct series {
    struct series *next;
    tl_traffic traffic;
};

struct metrics_row {
    struct series *series[OPERATIONS]; /* one for each transport that has been used */
    bool is_active;                    /* since the last sweep */
    bool is_pinned;                    /* a store's, or the agent's own: neither is in `peers` */
    uint64_t fallbacks[FALLBACK_KINDS];
    UT_hash_handle hh;
    char name[TL_MAX_NAME + 1];
};

struct metrics {
    struct totals totals;
    struct metrics_row *rows;
    struct metrics_row others;
    struct metrics_row *recent[1 << RECENT_BITS]; /* guesses, by where the caller keeps a name */
    time_t next_sweep;
};

tl_status metrics_create(struct metrics **metrics)
{
    return (*metrics = calloc(1, sizeof **metrics)) ? TL_OK : FAIL_NO_MEMORY("metrics");
}

static void free_series(struct metrics_row *row)
{
    for (size_t i = 0; i < OPERATIONS; i++) {
        struct series *series, *next;
        LL_FOREACH_SAFE(row->series[i], series, next)
        free(series);
    }
}

static void drop_row(struct metrics *metrics, struct metrics_row *row)
{
    HASH_DEL(metrics->rows, row); /* NOLINT(clang-analyzer-unix.Malloc) */
    free_series(row);
    free(row);
}

void metrics_destroy(struct metrics *metrics)
{
    if (!metrics)
        return;
    struct metrics_row *row, *next;
    HASH_ITER (hh, metrics->rows, row, next)
        drop_row(metrics, row);
    free_series(&metrics->others);
    free(metrics);
}

void metrics_sweep(tl_agent *agent)
{
    struct metrics *metrics = agent->metrics;
    struct metrics_row *row, *next;
    HASH_ITER (hh, metrics->rows, row, next) {
        tl_peer *peer;
        HASH_FIND_STR(agent->peers, row->name, peer);
        if (peer || row->is_pinned || row->is_active)
            row->is_active = false;
        else
            drop_row(metrics, row);
    }
    memset(metrics->recent, 0, sizeof metrics->recent);
}

static bool make_room(tl_agent *agent)
{
    struct metrics *metrics = agent->metrics;
    if (HASH_COUNT(metrics->rows) < TL_MAX_NAMED_PEERS)
        return true;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    if (now.tv_sec < metrics->next_sweep)
        return false;
    metrics->next_sweep = now.tv_sec + SWEEP_INTERVAL_SECONDS;
    metrics_sweep(agent);
    return HASH_COUNT(metrics->rows) < TL_MAX_NAMED_PEERS;
}

__attribute__((noinline)) static struct metrics_row *row_named(tl_agent *agent, const char *name)
{
    struct metrics *metrics = agent->metrics;
    struct metrics_row *row;
    HASH_FIND_STR(metrics->rows, name, row);
    if (row)
        return row;
    if (!make_room(agent) || !(row = calloc(1, sizeof *row)))
        return &metrics->others;
    memcpy(row->name, name, strnlen(name, TL_MAX_NAME));
    HASH_ADD_STR(metrics->rows, name, row);
    if (HASH_ADDED(row, hh))
        return row;
    free(row);
    return &metrics->others;
}

static struct metrics_row *row_of_peer(tl_peer *peer)
{
    if (!peer->metrics || peer->state != PEER_CURRENT) {
        peer->metrics = row_named(peer->agent, peer->name);
        peer->metrics->is_pinned |= peer->is_store || peer_is_self(peer);
    }
    return peer->metrics;
}

__attribute__((noinline)) static tl_traffic *
find_or_add(struct metrics_row *row, enum operation operation, const char *transport)
{
    static const char *const names[] = {
        [TRANSFER_READ] = "read", [TRANSFER_WRITE] = "write",    [TRANSFER_COPY] = "copy",
        [NOTIFY] = "notify",      [SERVED_READ] = "served_read", [SERVED_WRITE] = "served_write"};
    struct series *series;
    LL_FOREACH(row->series[operation], series)
    {
        if (!strcmp(series->traffic.transport, transport))
            break;
    }
    if (series) {
        LL_DELETE(row->series[operation], series);
    } else if ((series = calloc(1, sizeof *series))) {
        series->traffic.operation = names[operation];
        memcpy(series->traffic.peer, row->name, sizeof row->name);
    } else {
        return NULL;
    }
    series->traffic.transport = transport;
    LL_PREPEND(row->series[operation], series);
    return &series->traffic;
}

/* NULL without memory. The series that was used last is first in its list. */
static inline tl_traffic *traffic_of(struct metrics_row *row, enum operation operation,
                                     const char *transport)
{
    row->is_active = true;
    struct series *first = row->series[operation];
    return first && first->traffic.transport == transport ? &first->traffic
                                                          : find_or_add(row, operation, transport);
}

static inline void observe(tl_histogram *histogram, uint64_t duration)
{
    uint64_t whole_microseconds_below = (duration - (duration > 0)) / MICROSECOND;
    unsigned bit_length = 63 - (unsigned)__builtin_clzll(2 * whole_microseconds_below + 1);
    histogram->buckets[MIN(bit_length, TL_BUCKETS - 1)]++;
    histogram->sum += duration;
}

static inline void add_to_totals(struct totals *totals, const tl_transfer *transfer)
{
    const tl_transfer_info *info = &transfer->info;
    struct flow *direction = transfer->kind == TRANSFER_READ ? &totals->read : &totals->written;
    direction->requests++;
    direction->bytes += direction->last_bytes = info->bytes;
    observe(&totals->moving.histogram, totals->moving.last = (uint64_t)info->duration);
    /* One that ends within its post has no other time yet. */
    totals->posting.last = (uint64_t)(info->post_duration ? info->post_duration : info->duration);
    observe(&totals->posting.histogram, totals->posting.last);
}

void count_transfer(tl_agent *agent, const tl_transfer *transfer)
{
    const tl_transfer_info *info = &transfer->info;
    enum operation operation =
        !info->bytes && transfer->message ? NOTIFY : (enum operation)transfer->kind;
    tl_traffic *traffic = traffic_of(row_of_peer(transfer->peer), operation,
                                     info->transport ? info->transport : "none");
    if (!traffic)
        return;
    traffic->requests++;
    if (transfer->outcome) {
        size_t cause = (size_t)-transfer->outcome % TL_CAUSES;
        traffic->failures++;
        traffic->causes[cause]++;
        agent->metrics->totals.causes[cause]++;
        return;
    }
    traffic->bytes += info->bytes;
    observe(&traffic->durations, (uint64_t)info->duration);
    if (operation != NOTIFY)
        add_to_totals(&agent->metrics->totals, transfer);
}

void count_served(tl_agent *agent, const char *peer, const char *transport, bool is_write,
                  uint64_t bytes, bool was_refused)
{
    uint64_t scattered = (uintptr_t)peer * UINT64_C(0x9e3779b97f4a7c15);
    struct metrics_row **guess = &agent->metrics->recent[scattered >> (64 - RECENT_BITS)];
    if (!*guess || strcmp((*guess)->name, peer) != 0)
        *guess = row_named(agent, peer);
    tl_traffic *traffic = traffic_of(*guess, is_write ? SERVED_WRITE : SERVED_READ, transport);
    if (!traffic)
        return;
    traffic->requests++;
    if (was_refused)
        traffic->failures++;
    else
        traffic->bytes += bytes;
}

void count_served_reads(tl_agent *agent, const char *peer, const char *transport, uint64_t requests,
                        uint64_t bytes)
{
    tl_traffic *traffic = traffic_of(row_named(agent, peer), SERVED_READ, transport);
    if (!traffic)
        return;
    traffic->requests += requests;
    traffic->bytes += bytes;
}

void count_fallback(tl_agent *agent, const char *peer, enum fallback fallback)
{
    struct metrics_row *row = row_named(agent, peer);
    row->is_active = true;
    row->fallbacks[fallback]++;
}

struct listing {
    char *entries;
    size_t entry_size, capacity, count;
};

static void list(struct listing *listing, const void *entry, size_t size)
{
    if (listing->count < listing->capacity)
        copy_out(listing->entries + listing->count * listing->entry_size, listing->entry_size,
                 entry, size);
    listing->count++;
}

static void list_traffic(struct listing *listing, const struct metrics_row *row)
{
    for (size_t i = 0; i < OPERATIONS; i++) {
        for (const struct series *series = row->series[i]; series; series = series->next)
            list(listing, &series->traffic, sizeof series->traffic);
    }
}

static void list_fallbacks(struct listing *listing, const struct metrics_row *row)
{
    static const char *const kinds[FALLBACK_KINDS] = {[FALLBACK_TRANSPORT] = "transport",
                                                      [FALLBACK_RDMA] = "rdma",
                                                      [FALLBACK_PATH] = "path",
                                                      [FALLBACK_STAGING] = "staging"};
    for (size_t i = 0; i < FALLBACK_KINDS; i++) {
        if (!row->fallbacks[i])
            continue;
        tl_fallbacks entry = {.kind = kinds[i], .count = row->fallbacks[i]};
        memcpy(entry.peer, row->name, sizeof entry.peer);
        list(listing, &entry, sizeof entry);
    }
}

static tl_status list_rows(tl_agent *agent, struct listing listing,
                           void (*list_row)(struct listing *, const struct metrics_row *),
                           size_t *count)
{
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    for (const struct metrics_row *row = agent->metrics->rows; row; row = row->hh.next)
        list_row(&listing, row);
    list_row(&listing, &agent->metrics->others);
    agent_unlock(agent);
    *count = listing.count;
    return TL_OK;
}

tl_status tl_metrics_traffic(tl_agent *agent, tl_traffic *entries, size_t entry_size,
                             size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(entries || !capacity);
    return list_rows(agent, (struct listing){(char *)entries, entry_size, capacity}, list_traffic,
                     count);
}

tl_status tl_metrics_fallbacks(tl_agent *agent, tl_fallbacks *entries, size_t entry_size,
                               size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(entries || !capacity);
    return list_rows(agent, (struct listing){(char *)entries, entry_size, capacity}, list_fallbacks,
                     count);
}

tl_status metrics_totals(tl_agent *agent, struct totals *totals)
{
    tl_status status = agent_enter(agent);
    if (!status) {
        *totals = agent->metrics->totals;
        agent_unlock(agent);
    }
    return status;
}
