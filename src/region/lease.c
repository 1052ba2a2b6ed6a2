#include "region/lease.h"

#include "wire/ticket.h"

static const char *const endings[] = {[TL_LEASE_USED] = "has been used up",
                                      [TL_LEASE_EXPIRED] = "has expired",
                                      [TL_LEASE_REVOKED] = "was revoked"};

static const enum refusal refusals[] = {[TL_LEASE_LIVE] = REFUSAL_GONE, /* nothing is known of it */
                                        [TL_LEASE_USED] = REFUSAL_USED_UP,
                                        [TL_LEASE_EXPIRED] = REFUSAL_EXPIRED,
                                        [TL_LEASE_REVOKED] = REFUSAL_REVOKED};

static struct context *context_of(const tl_lease *lease)
{
    return lease->registry->context;
}

/* ---- Ending ---- */

static bool has_ended(void *argument)
{
    const tl_lease *lease = argument;
    return lease->outcome != TL_LEASE_LIVE && !lease->accesses_in_use;
}

static void publish_if_ended(tl_lease *lease)
{
    if (!has_ended(lease))
        return;
    completions_deliver(&lease->watchers);
    progress_wake_waiters(&context_of(lease)->progress);
}

void lease_release_access(tl_lease *lease)
{
    lease->accesses_in_use--;
    publish_if_ended(lease);
}

static void end(tl_lease *lease, tl_lease_state outcome)
{
    if (lease->outcome != TL_LEASE_LIVE)
        return;
    lease->outcome = outcome;
    lease->registry->lease_counts[TL_LEASE_LIVE]--;
    lease->registry->lease_counts[outcome]++;
    timer_stop(&context_of(lease)->progress.timers, &lease->expiry);
    accesses_revoke_lease(lease->registry, lease, refusals[outcome]);
    publish_if_ended(lease);
}

static void expire(struct timer *timer)
{
    end(CONTAINER_OF(timer, tl_lease, expiry), TL_LEASE_EXPIRED);
}

/* The timer comes last in a turn, and late in a process that was frozen. */
static bool is_live(tl_lease *lease)
{
    if (lease->outcome == TL_LEASE_LIVE && clock_now() >= lease->expires_at)
        end(lease, TL_LEASE_EXPIRED);
    return lease->outcome == TL_LEASE_LIVE;
}

/* Drops the lock, for one copy or kernel at most. */
static void await_end(tl_lease *lease)
{
    progress_sleep(&context_of(lease)->progress, has_ended, lease, NEVER);
}

void leases_close_all(struct registry *registry)
{
    for (tl_lease *lease = registry->leases; lease; lease = lease->hh.next)
        end(lease, TL_LEASE_REVOKED);
    ended_leases_clear(registry);
}

/* ---- Requests ---- */

static tl_lease *by_key(const struct registry *registry, uint64_t key)
{
    tl_lease *lease;
    HASH_FIND(hh, registry->leases, &key, sizeof key, lease);
    return lease;
}

tl_layout *lease_hold_blocks(struct registry *registry, uint64_t key)
{
    if (context_enter(registry->context))
        return NULL;
    const tl_lease *lease = by_key(registry, key);
    tl_layout *blocks = lease ? layout_hold(lease->blocks) : NULL;
    context_unlock(registry->context);
    return blocks;
}

enum refusal lease_find(struct registry *registry, uint64_t key, uint32_t rights, tl_lease **result)
{
    tl_lease *lease = by_key(registry, key);
    if (!lease)
        return refusals[ended_leases_find(registry, key)];
    if (!is_live(lease))
        return refusals[lease->outcome];
    if (rights & ~lease->rights)
        return REFUSAL_NOT_LEASED;
    *result = lease;
    return REFUSAL_NONE;
}

bool lease_has_its_regions(const tl_lease *lease)
{
    const struct run_table *table = &lease->blocks->table;
    for (const struct run *run = table->runs; run < table->runs + table->count; run++) {
        bool is_new = run == table->runs || run->key != run[-1].key;
        if (is_new && !region_by_key(&lease->registry->regions, run->key))
            return false;
    }
    return true;
}

bool lease_translate(uint64_t key, const tl_layout *blocks, struct pieces *pieces)
{
    const uint64_t grain = layout_piece_size(blocks);
    const struct run *run = blocks->table.runs;
    struct piece ranges[MAX_PIECES], latest = {0};
    uint64_t latest_start = 0; /* a resharded holder asks for many ranges of each piece */
    size_t count = pieces->count;
    memcpy(ranges, pieces->at, count * sizeof *ranges);
    pieces->count = 0;
    for (const struct piece *range = ranges; range < ranges + count; range++) {
        if (range->key != key || range->size > blocks->bytes ||
            range->address > blocks->bytes - range->size || pieces->count == MAX_PIECES)
            return false;
        if (range->address - latest_start >= latest.size) {
            latest_start = range->address - range->address % grain;
            latest = layout_peek(blocks, layout_seek(blocks, latest_start), &run);
        }
        uint64_t skip = range->address - latest_start;
        if (range->size <= grain - skip) {
            pieces->at[pieces->count++] =
                (struct piece){latest.key, latest.address + skip, range->size};
        } else if ((skip + range->size - 1) / grain < MAX_PIECES - pieces->count) {
            struct cursor cursor = layout_seek(blocks, range->address);
            layout_append(blocks, &cursor, range->size, pieces);
        } else {
            return false;
        }
    }
    return true;
}

enum refusal lease_count_use(struct registry *registry, uint64_t key, uint64_t use, bool by_map)
{
    tl_lease *lease = by_key(registry, key);
    if (!lease)
        return refusals[ended_leases_find(registry, key)];
    for (size_t i = 0; i < MIN(lease->uses, RECENT_USES); i++) {
        if (lease->recent_uses[i] == use)
            return REFUSAL_NONE;
    }
    if (!is_live(lease))
        return refusals[lease->outcome];
    if (by_map && !lease_has_its_regions(lease))
        return REFUSAL_UNMAPPED;
    lease->recent_uses[lease->uses++ % RECENT_USES] = use;
    if (lease->uses == lease->most_uses)
        end(lease, TL_LEASE_USED);
    return REFUSAL_NONE;
}

/* ---- The owner's calls ---- */

static tl_status check_duration(int64_t duration)
{
    if (duration > 0 || duration == TL_FOREVER)
        return TL_OK;
    return FAIL(TL_ERR_INVALID, "a lease lasts for a positive time, not %g s",
                clock_seconds(duration));
}

static void run_for(tl_lease *lease, int64_t duration)
{
    struct timers *timers = &context_of(lease)->progress.timers;
    lease->expires_at = clock_after(clock_now(), duration);
    if (lease->expires_at == NEVER)
        timer_stop(timers, &lease->expiry);
    else
        timer_start(timers, &lease->expiry, lease->expires_at);
}

static void write_ticket(tl_lease *lease, const uint8_t *incarnation)
{
    const tl_layout *blocks = lease->blocks;
    int gpu = blocks->bytes ? layout_gpu(blocks, (struct cursor){0}) : -1;
    struct ticket ticket = {
        .key = lease->key,
        .bytes = blocks->bytes,
        .grain = MAX(layout_piece_size(blocks), 1),
        .rights = lease->rights,
        .flags = TL_REGION_ON_GPU(gpu) | (blocks->table.has_lease_only ? TL_REGION_LEASE_ONLY : 0) |
                 (blocks->table.lacks_fabric || gpu < 0 ? 0 : TL_REGION_FABRIC) |
                 (blocks->table.has_unshareable ? 0 : TL_REGION_SHAREABLE)};
    memcpy(ticket.owner, incarnation, sizeof ticket.owner);
    ticket_encode(lease->ticket, &ticket);
}

static tl_status enlist(struct registry *registry, tl_lease *lease, int64_t duration)
{
    tl_status status = context_enter(registry->context);
    if (status)
        return status;
    if (HASH_COUNT(registry->leases) >= TL_MAX_LEASES) {
        status = FAIL(TL_ERR_LIMIT, "an agent holds at most %d leases; release those that ended",
                      TL_MAX_LEASES);
    } else {
        HASH_ADD(hh, registry->leases, key, sizeof lease->key, lease);
        status = HASH_ADDED(lease, hh) ? TL_OK : FAIL_NO_MEMORY("a lease");
    }
    if (!status) {
        registry->lease_counts[TL_LEASE_LIVE]++;
        run_for(lease, duration);
    }
    context_unlock(registry->context);
    return status;
}

static void destroy(tl_lease *lease)
{
    tl_layout_release(lease->blocks);
    free(lease);
}

tl_status lease_grant(struct registry *registry, const uint8_t *incarnation, tl_layout *blocks,
                      uint32_t rights, int64_t duration, uint64_t uses, tl_lease **result)
{
    uint64_t key;
    tl_status status = check_duration(duration) ?: region_random_keys(&key, 1);
    if (status)
        return status;
    tl_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return FAIL_NO_MEMORY("a lease");
    *lease = (tl_lease){.key = key,
                        .registry = registry,
                        .blocks = layout_hold(blocks),
                        .rights = rights,
                        .most_uses = uses,
                        .expiry.fire = expire};
    write_ticket(lease, incarnation);
    if ((status = enlist(registry, lease, duration)))
        destroy(lease);
    else
        *result = lease;
    return status;
}

const void *tl_lease_ticket(const tl_lease *lease)
{
    return lease ? lease->ticket : NULL;
}

tl_status tl_lease_renew(tl_lease *lease, int64_t duration)
{
    REQUIRE(lease);
    tl_status status = check_duration(duration) ?: context_enter(context_of(lease));
    if (status)
        return status;
    if (is_live(lease)) {
        run_for(lease, duration);
    } else {
        await_end(lease);
        status = FAIL(TL_ERR_LEASE_ENDED, "the lease %s; grant another", endings[lease->outcome]);
    }
    context_unlock(context_of(lease));
    return status;
}

static void revoke_now(tl_lease *lease)
{
    if (is_live(lease))
        end(lease, TL_LEASE_REVOKED);
    await_end(lease);
}

void tl_lease_revoke(tl_lease *lease)
{
    if (!lease || context_enter_any(context_of(lease)))
        return;
    revoke_now(lease);
    context_unlock(context_of(lease));
}

void tl_lease_release(tl_lease *lease)
{
    if (!lease || context_enter_any(context_of(lease)))
        return;
    revoke_now(lease);
    HASH_DEL(lease->registry->leases, lease);
    ended_leases_add(lease->registry, lease->key, lease->outcome);
    context_unlock(context_of(lease));
    destroy(lease);
}

tl_status tl_lease_wait(tl_lease *lease, int64_t timeout)
{
    REQUIRE(lease);
    tl_status status = context_enter_any(context_of(lease));
    if (status)
        return status;
    if (is_live(lease))
        progress_wait(&context_of(lease)->progress, has_ended, lease, timeout);
    if (is_live(lease))
        status = TL_PENDING;
    else
        await_end(lease);
    context_unlock(context_of(lease));
    return status;
}

tl_status tl_lease_describe(tl_lease *lease, tl_lease_info *result, size_t result_size)
{
    REQUIRE(lease && result);
    tl_status status = context_enter_any(context_of(lease));
    if (status)
        return status;
    if (!is_live(lease))
        await_end(lease);
    tl_lease_info info = {lease->outcome, lease->uses, lease->blocks->bytes,
                          lease->expires_at == NEVER ? TL_FOREVER : lease->expires_at};
    context_unlock(context_of(lease));
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

tl_status tl_queue_watch_lease(tl_queue *queue, tl_lease *lease, uint64_t tag)
{
    REQUIRE(queue && lease);
    if (!completion_queue_is_of(queue, context_of(lease)))
        return FAIL(TL_ERR_INVALID, "a queue watches leases of its own agent");
    return completion_queue_watch(queue, &lease->watchers, has_ended, lease, tag);
}
