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

struct counters_row {
    struct series *series[OPERATIONS]; /* one for each transport that has been used */
    bool is_active;                    /* since the last sweep */
    bool is_pinned;                    /* a store's, or the agent's own: neither is in `peers` */
    uint64_t fallbacks[FALLBACK_KINDS];
    UT_hash_handle hh;
    char name[TL_MAX_NAME + 1];
};

struct counters {
    struct totals totals;
    struct counters_row *rows;
    struct counters_row others;
    struct counters_row *recent[1 << RECENT_BITS]; /* guesses, by where the caller keeps a name */
    time_t next_sweep;
};

tl_status counters_create(struct counters **counters)
{
    return (*counters = calloc(1, sizeof **counters)) ? TL_OK : FAIL_NO_MEMORY("metrics");
}

static void free_series(struct counters_row *row)
{
    for (size_t i = 0; i < OPERATIONS; i++) {
        struct series *series, *next;
        LL_FOREACH_SAFE(row->series[i], series, next)
        free(series);
    }
}

static void free_row(struct counters_row *row)
{
    free_series(row);
    free(row);
}

void counters_destroy(struct counters *counters)
{
    if (!counters)
        return;
    HASH_DESTROY_ALL(hh, counters->rows, free_row);
    free_series(&counters->others);
    free(counters);
}

void counters_sweep(struct dispatcher *dispatcher)
{
    struct counters *counters = dispatcher->counters;
    struct counters_row *row, *next;
    HASH_ITER (hh, counters->rows, row, next) {
        tl_peer *peer;
        HASH_FIND_STR(dispatcher->peers, row->name, peer);
        if (peer || row->is_pinned || row->is_active) {
            row->is_active = false;
        } else {
            HASH_DEL(counters->rows, row); /* NOLINT(clang-analyzer-unix.Malloc) */
            free_row(row);
        }
    }
    memset(counters->recent, 0, sizeof counters->recent);
}

static bool make_room(struct dispatcher *dispatcher)
{
    struct counters *counters = dispatcher->counters;
    if (HASH_COUNT(counters->rows) < TL_MAX_NAMED_PEERS)
        return true;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    if (now.tv_sec < counters->next_sweep)
        return false;
    counters->next_sweep = now.tv_sec + SWEEP_INTERVAL_SECONDS;
    counters_sweep(dispatcher);
    return HASH_COUNT(counters->rows) < TL_MAX_NAMED_PEERS;
}

__attribute__((noinline)) static struct counters_row *row_named(struct dispatcher *dispatcher,
                                                                const char *name)
{
    struct counters *counters = dispatcher->counters;
    struct counters_row *row;
    HASH_FIND_STR(counters->rows, name, row);
    if (row)
        return row;
    if (!make_room(dispatcher) || !(row = calloc(1, sizeof *row)))
        return &counters->others;
    memcpy(row->name, name, strnlen(name, TL_MAX_NAME));
    HASH_ADD_STR(counters->rows, name, row);
    if (HASH_ADDED(row, hh))
        return row;
    free(row);
    return &counters->others;
}

static struct counters_row *row_of_peer(tl_peer *peer)
{
    if (!peer->counters || peer->state != PEER_CURRENT) {
        peer->counters = row_named(peer->dispatcher, peer->name);
        peer->counters->is_pinned |= !peer->hh.tbl;
    }
    return peer->counters;
}

__attribute__((noinline)) static tl_traffic *
find_or_add(struct counters_row *row, enum operation operation, const char *transport)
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
static inline tl_traffic *traffic_of(struct counters_row *row, enum operation operation,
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
    /* A transfer that ends within its post has no separate time for posting. */
    totals->posting.last = (uint64_t)(info->post_duration ? info->post_duration : info->duration);
    observe(&totals->posting.histogram, totals->posting.last);
}

static inline size_t cause_of(tl_status failure)
{
    return (size_t)-failure % TL_CAUSES;
}

void count_transfer(const tl_transfer *transfer)
{
    struct dispatcher *dispatcher = transfer->peer->dispatcher;
    const tl_transfer_info *info = &transfer->info;
    enum operation operation =
        !info->bytes && transfer->message ? NOTIFY : (enum operation)transfer->kind;
    tl_traffic *traffic = traffic_of(row_of_peer(transfer->peer), operation,
                                     info->transport ? info->transport : "none");
    if (!traffic)
        return;
    traffic->requests++;
    if (transfer->outcome) {
        size_t cause = cause_of(transfer->outcome);
        traffic->failures++;
        traffic->causes[cause]++;
        dispatcher->counters->totals.causes[cause]++;
        return;
    }
    traffic->bytes += info->bytes;
    observe(&traffic->durations, (uint64_t)info->duration);
    traffic->queued_time += (uint64_t)MAX(transfer->queued_time, 0);
    if (operation != NOTIFY)
        add_to_totals(&dispatcher->counters->totals, transfer);
}

void count_served(struct dispatcher *dispatcher, const char *peer, const char *transport,
                  bool is_write, uint64_t requests, uint64_t bytes, bool were_refused)
{
    uint64_t scattered = (uintptr_t)peer * UINT64_C(0x9e3779b97f4a7c15);
    struct counters_row **guess = &dispatcher->counters->recent[scattered >> (64 - RECENT_BITS)];
    if (!*guess || strcmp((*guess)->name, peer) != 0)
        *guess = row_named(dispatcher, peer);
    tl_traffic *traffic = traffic_of(*guess, is_write ? SERVED_WRITE : SERVED_READ, transport);
    if (!traffic)
        return;
    traffic->requests += requests;
    if (were_refused)
        traffic->failures += requests;
    else
        traffic->bytes += bytes;
}

void count_fallback(struct dispatcher *dispatcher, const char *peer, enum fallback fallback)
{
    struct counters_row *row = row_named(dispatcher, peer);
    row->is_active = true;
    row->fallbacks[fallback]++;
}

void count_pull(struct dispatcher *dispatcher, tl_status outcome, uint64_t bytes, int64_t duration)
{
    struct pull_counts *pulls = &dispatcher->counters->totals.pulls;
    pulls->ended++;
    if (outcome) {
        pulls->causes[cause_of(outcome)]++;
        return;
    }
    pulls->bytes += bytes;
    observe(&pulls->durations, (uint64_t)MAX(duration, 0));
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

static void list_traffic(struct listing *listing, const struct counters_row *row)
{
    for (size_t i = 0; i < OPERATIONS; i++) {
        for (const struct series *series = row->series[i]; series; series = series->next)
            list(listing, &series->traffic, sizeof series->traffic);
    }
}

static void list_fallbacks(struct listing *listing, const struct counters_row *row)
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

static tl_status list_rows(struct dispatcher *dispatcher, struct listing listing,
                           void (*list_row)(struct listing *, const struct counters_row *),
                           size_t *count)
{
    tl_status status = context_enter(dispatcher->context);
    if (status)
        return status;
    for (const struct counters_row *row = dispatcher->counters->rows; row; row = row->hh.next)
        list_row(&listing, row);
    list_row(&listing, &dispatcher->counters->others);
    context_unlock(dispatcher->context);
    *count = listing.count;
    return TL_OK;
}

tl_status counters_traffic(struct dispatcher *dispatcher, tl_traffic *entries, size_t entry_size,
                           size_t capacity, size_t *count)
{
    return list_rows(dispatcher, (struct listing){(char *)entries, entry_size, capacity},
                     list_traffic, count);
}

tl_status counters_fallbacks(struct dispatcher *dispatcher, tl_fallbacks *entries,
                             size_t entry_size, size_t capacity, size_t *count)
{
    return list_rows(dispatcher, (struct listing){(char *)entries, entry_size, capacity},
                     list_fallbacks, count);
}

struct rdma_counts *counters_rdma(struct dispatcher *dispatcher)
{
    return &dispatcher->counters->totals.rdma;
}

tl_status counters_totals(struct dispatcher *dispatcher, struct totals *totals)
{
    tl_status status = context_enter(dispatcher->context);
    if (!status) {
        *totals = dispatcher->counters->totals;
        memcpy(totals->leases, dispatcher->registry->lease_counts, sizeof totals->leases);
        context_unlock(dispatcher->context);
    }
    return status;
}
