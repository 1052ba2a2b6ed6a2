#include "region/access.h"

#include "platform/vector.h"
#include "region/lease.h"
#include "transfer/transfer.h"

#include <inttypes.h>

/* A destination of this size is seldom in the cache, and is written faster around it. */
#define UNCACHED_BYTES (256 * KIB)

static enum refusal admit(struct access *access, const struct region *region, unsigned mode)
{
    if (!region)
        return REFUSAL_GONE;
    if (!(mode & ACCESS_TRUSTED) && (region->flags & TL_REGION_LEASE_ONLY))
        return REFUSAL_NOT_LEASED;
    if ((mode & ACCESS_WRITE) && (region->flags & TL_REGION_READ_ONLY))
        return REFUSAL_READ_ONLY;
    if (access->gpu < 0 && (mode & ACCESS_GPU))
        access->gpu = MAX(TL_REGION_GPU(region->flags), 0);
    return TL_REGION_GPU(region->flags) == access->gpu ? REFUSAL_NONE : REFUSAL_BOUNDS;
}

static enum refusal resolve(const tl_agent *agent, struct access *access, unsigned mode)
{
    struct iovec *part = access->parts;
    const struct piece *piece = access->pieces.at, *end = piece + access->pieces.count;
    access->gpu = -1;
    while (piece < end) {
        access->refused = *piece;
        const struct region *region = region_by_key(&agent->regions, piece->key);
        enum refusal refusal = admit(access, region, mode);
        if (refusal)
            return refusal;
        access->vector.is_file_backed |= region->is_file_backed;
        /* Copies, which the stores cannot alias. */
        const uint64_t key = region->key, address = region->address, size = region->size;
        for (; piece < end && piece->key == key; piece++) {
            if (piece->size > size || piece->address - address > size - piece->size)
                return REFUSAL_BOUNDS;
            *part++ = (struct iovec){(void *)(uintptr_t)piece->address, piece->size};
        }
    }
    return REFUSAL_NONE;
}

static enum refusal resolve_tiles(const tl_agent *agent, struct access *access, unsigned mode)
{
    const struct pieces *tiles = &access->pieces;
    uint64_t before, after;
    access->gpu = -1;
    access->is_file_backed = false;
    if (tiles->bytes > STAGING_BYTES || !tiling_measure(&access->tiling, tiles, &before, &after))
        return REFUSAL_BOUNDS;
    for (const struct piece *tile = tiles->at; tile < tiles->at + tiles->count; tile++) {
        access->refused = *tile;
        const struct region *region = region_by_key(&agent->regions, tile->key);
        enum refusal refusal = admit(access, region, mode);
        if (refusal)
            return refusal;
        if (!region_covers(region, tile->address - before, before + after))
            return REFUSAL_BOUNDS;
        access->is_file_backed |= region->is_file_backed;
    }
    return REFUSAL_NONE;
}

static enum refusal resolve_lease(tl_agent *agent, struct access *access, unsigned mode)
{
    tl_lease *lease;
    uint32_t rights = mode & ACCESS_WRITE ? TL_LEASE_WRITE : TL_LEASE_READ;
    enum refusal refusal = lease_find(agent, access->pieces.at->key, rights, &lease);
    if (refusal)
        return refusal;
    refusal = lease_translate(lease->key, lease->blocks, &access->pieces)
                  ? resolve(agent, access, mode | ACCESS_TRUSTED)
                  : REFUSAL_BOUNDS;
    access->refused.key = 0; /* a holder must not learn a region's */
    access->lease = refusal ? NULL : lease;
    return refusal;
}

/* Of the transfer's layouts, the one that a read or a write of the agent's own memory goes by. */
static const tl_layout *own_layout(const tl_transfer *transfer, bool writes)
{
    return transfer->kind == TRANSFER_COPY && writes ? transfer->remote : transfer->local;
}

static enum refusal resolve_again(const tl_agent *agent, struct access *access, unsigned mode,
                                  const tl_transfer *transfer)
{
    const tl_layout *layout = own_layout(transfer, mode & ACCESS_WRITE);
    int gpu = mode & ACCESS_GPU ? layout->table.gpu : -1;
    return pieces_rebind(&access->pieces, layout, gpu)
               ? resolve(agent, access, mode | ACCESS_TRUSTED)
               : REFUSAL_GONE;
}

bool access_open(tl_agent *agent, struct access *access, unsigned mode, tl_transfer *transfer)
{
    access->vector = (tl_vector){.next = access->parts, .bulk = mode & ACCESS_BULK};
    bool is_tiled = access->awaits_staging = mode & ACCESS_TILED;
    access->refusal =
        (is_tiled ? resolve_tiles : resolve)(agent, access, mode | (transfer ? ACCESS_TRUSTED : 0));
    access->writes = mode & ACCESS_WRITE;
    if (is_tiled)
        access->vector = vector_of(access->parts, access->staging, access->pieces.bytes);
    else if (access->refusal == REFUSAL_GONE && transfer)
        access->refusal = resolve_again(agent, access, mode, transfer);
    else if (access->refusal == REFUSAL_GONE && access->refused.key == access->pieces.at->key)
        access->refusal = resolve_lease(agent, access, mode);
    if (!is_tiled)
        access->vector.count = access->pieces.count;
    access->vector.bytes = access->pieces.bytes;
    if (access->refusal) {
        if (transfer)
            transfer_fail(transfer, TL_ERR_STALE, "its own memory at %#" PRIx64 " was deregistered",
                          access->refused.address);
        return false;
    }
    access->transfer = transfer;
    access->is_open = true;
    DL_APPEND(agent->accesses, access);
    return true;
}

bool access_open_side(tl_agent *agent, struct access *access, unsigned mode, tl_transfer *transfer,
                      const tl_layout *side, struct cursor *cursor, uint64_t bytes)
{
    if (transfer_tiles(transfer, side)) {
        layout_walk_tiles(side, cursor, bytes, &access->tiling, &access->pieces);
        mode |= ACCESS_TILED;
    } else {
        layout_walk(side, cursor, bytes, &access->pieces);
    }
    bool is_bulk = transfer->info.bytes >= (mode & ACCESS_WRITE ? UNCACHED_BYTES : BULK_BYTES);
    return access_open(agent, access, mode | (is_bulk ? ACCESS_BULK : 0), transfer);
}

void access_stage(tl_agent *agent, struct access *access)
{
    if (!access->awaits_staging || !access->is_open || access->refusal)
        return;
    access->awaits_staging = false;
    access_enter(access);
    agent_unlock(agent);
    access->vector.has_faulted = !tiling_copy(&access->tiling, &access->pieces, access->staging,
                                              !access->writes, access->is_file_backed);
    agent_lock(agent);
    access_leave(agent, access);
}

void access_private(struct access *access, void *bytes, size_t size)
{
    access->vector = vector_of(access->parts, bytes, size);
    access->refusal = REFUSAL_NONE;
}

void access_nothing(struct access *access, size_t size)
{
    access->vector = (tl_vector){.bytes = size};
    access->refusal = REFUSAL_ABANDONED;
}

void access_close(tl_agent *agent, struct access *access)
{
    if (access->is_open)
        DL_DELETE(agent->accesses, access);
    access->is_open = false;
    access->lease = NULL;
    access->transfer = NULL;
}

void access_enter(struct access *access)
{
    access->in_use = true;
    if (access->transfer)
        access->transfer->accesses_in_use++;
    if (access->lease)
        access->lease->accesses_in_use++;
}

void access_leave(tl_agent *agent, struct access *access)
{
    tl_transfer *transfer = access->transfer;
    tl_lease *lease = access->lease;
    if (access->vector.has_faulted && !access->refusal) {
        access->refusal = REFUSAL_FAULT;
        access->refused.key = 0;
        if (transfer)
            transfer_fail(transfer, TL_ERR_IO, "its own memory " FAULT_CAUSE);
    }
    access->in_use = false;
    if (lease)
        lease->accesses_in_use--;
    if (transfer)
        transfer->accesses_in_use--;
    if (!access->refusal)
        return;
    access->transfer = NULL;
    access->lease = NULL;
    if (lease)
        lease_settle(lease);
    if (transfer)
        transfer_settle(transfer);
    progress_wake_waiters(&agent->progress);
}

static bool touches(const struct access *access, uint64_t key)
{
    for (size_t i = 0; i < access->pieces.count; i++) {
        if (access->pieces.at[i].key == key)
            return true;
    }
    return false;
}

struct revocation {
    const tl_agent *agent;
    uint64_t key;
};

static bool is_unused(void *argument)
{
    const struct revocation *revocation = argument;
    const struct access *access;
    DL_FOREACH (revocation->agent->accesses, access) {
        if (access->in_use && touches(access, revocation->key))
            return false;
    }
    return true;
}

/* Whether other regions cover the open access. A GPU's job reads the pieces while it is in use. */
static bool outlives_region(const tl_agent *agent, struct access *access)
{
    if (!access->transfer || (access->gpu >= 0 && access->in_use) ||
        !pieces_rebind(&access->pieces, own_layout(access->transfer, access->writes), access->gpu))
        return false;
    for (size_t i = 0; access->writes && i < access->pieces.count; i++) {
        if (region_by_key(&agent->regions, access->pieces.at[i].key)->flags & TL_REGION_READ_ONLY)
            return false;
    }
    return true;
}

void access_revoke_region(tl_agent *agent, const struct region *region)
{
    struct access *access;
    DL_FOREACH (agent->accesses, access) {
        if (access->refusal || !touches(access, region->key) || outlives_region(agent, access))
            continue;
        access->refusal = REFUSAL_GONE;
        access->refused.key = access->lease ? 0 : region->key;
        char text[REGION_TEXT_SIZE];
        if (access->transfer)
            transfer_fail(access->transfer, TL_ERR_STALE, "its own memory, %s, was deregistered",
                          region_format(region, text));
    }
}

void access_await_region(tl_agent *agent, uint64_t key)
{
    progress_sleep(&agent->progress, is_unused, &(struct revocation){agent, key}, NEVER);
}

void access_revoke_lease(tl_agent *agent, const tl_lease *lease, enum refusal refusal)
{
    struct access *access;
    DL_FOREACH (agent->accesses, access) {
        if (access->lease != lease)
            continue;
        access->refusal = access->refusal ?: refusal;
        access->refused.key = 0;
        if (!access->in_use)
            access->lease = NULL;
    }
}

void access_abandon(struct access *access)
{
    access->refusal = REFUSAL_ABANDONED;
    if (!access->in_use)
        access->transfer = NULL;
}

void access_revoke_transfer(tl_agent *agent, const tl_transfer *transfer)
{
    struct access *access;
    DL_FOREACH (agent->accesses, access) {
        if (access->transfer == transfer)
            access_abandon(access);
    }
}
