#include "region/access.h"

#include "platform/vector.h"
#include "region/lease.h"
#include "region/rebind.h"

#include <inttypes.h>
#include <stdio.h>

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

static enum refusal resolve(const struct registry *registry, struct access *access, unsigned mode)
{
    struct iovec *part = access->parts;
    const struct piece *piece = access->pieces.at, *end = piece + access->pieces.count;
    access->gpu = -1;
    access->is_swappable = access->is_divided = false;
    for (const struct region *region = NULL; piece < end;) {
        access->refused = *piece;
        region = region_after(&registry->regions, region, piece->key);
        enum refusal refusal = admit(access, region, mode);
        if (refusal)
            return refusal;
        access->vector.is_file_backed |= region->is_file_backed;
        access->is_swappable |= region->is_swappable;
        access->is_divided |= region->is_divided;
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

static enum refusal resolve_tiles(const struct registry *registry, struct access *access,
                                  unsigned mode)
{
    const struct pieces *tiles = &access->pieces;
    uint64_t before, after;
    access->gpu = -1;
    access->is_file_backed = false;
    if (tiles->bytes > STAGING_BYTES || !tiling_measure(&access->tiling, tiles, &before, &after))
        return REFUSAL_BOUNDS;
    for (const struct piece *tile = tiles->at; tile < tiles->at + tiles->count; tile++) {
        access->refused = *tile;
        const struct region *region = region_by_key(&registry->regions, tile->key);
        enum refusal refusal = admit(access, region, mode);
        if (refusal)
            return refusal;
        if (!region_covers(region, tile->address - before, before + after))
            return REFUSAL_BOUNDS;
        access->is_file_backed |= region->is_file_backed;
    }
    return REFUSAL_NONE;
}

static enum refusal resolve_lease(struct registry *registry, struct access *access, unsigned mode)
{
    tl_lease *lease;
    uint32_t rights = mode & ACCESS_WRITE ? TL_LEASE_WRITE : TL_LEASE_READ;
    enum refusal refusal = lease_find(registry, access->pieces.at->key, rights, &lease);
    if (refusal)
        return refusal;
    refusal = lease_translate(lease->key, lease->blocks, &access->pieces)
                  ? resolve(registry, access, mode | ACCESS_TRUSTED)
                  : REFUSAL_BOUNDS;
    access->refused.key = 0; /* a holder must not learn a region's */
    access->lease = refusal ? NULL : lease;
    return refusal;
}

static enum refusal resolve_rebound(const struct registry *registry, struct access *access,
                                    unsigned mode)
{
    int gpu = mode & ACCESS_GPU ? access->layout->table.gpu : -1;
    return pieces_rebind(&registry->regions, &access->pieces, access->layout, gpu)
               ? resolve(registry, access, mode)
               : REFUSAL_GONE;
}

bool access_open(struct registry *registry, struct access *access, unsigned mode,
                 struct access_owner *owner)
{
    ASSERT_LOCKED(&registry->context->progress);
    assert(!access->is_open);
    mode |= owner ? ACCESS_TRUSTED : 0;
    access->writes = mode & ACCESS_WRITE;
    access->is_for_kernel = mode & (ACCESS_GPU | ACCESS_PINNED);
    access->awaits_staging = mode & ACCESS_TILED;
    if (mode & ACCESS_TILED) {
        access->refusal = resolve_tiles(registry, access, mode);
        access->vector = vector_of(access->parts, access->staging, access->pieces.bytes);
    } else {
        access->vector = (tl_vector){.next = access->parts, .bulk = mode & ACCESS_BULK};
        access->refusal = resolve(registry, access, mode);
        if (access->refusal == REFUSAL_GONE && owner)
            access->refusal = resolve_rebound(registry, access, mode);
        else if (access->refusal == REFUSAL_GONE && access->refused.key == access->pieces.at->key)
            access->refusal = resolve_lease(registry, access, mode);
        access->vector.count = access->pieces.count;
        access->vector.bytes = access->pieces.bytes;
    }
    if (access->refusal && owner) {
        char cause[64];
        snprintf(cause, sizeof cause, "its own memory at %#" PRIx64 " was deregistered",
                 access->refused.address);
        owner->ops->fail(owner, TL_ERR_STALE, cause);
    }
    if (access->refusal)
        return false;
    access->registry = registry;
    access->owner = owner;
    access->is_open = true;
    access->is_awaited = false;
    DL_APPEND(registry->accesses, access);
    return true;
}

void access_stage(struct access *access)
{
    if (!access->awaits_staging || !access->is_open || access->refusal)
        return;
    access->awaits_staging = false;
    access_enter(access);
    context_unlock(access->registry->context);
    access->vector.has_faulted = !tiling_copy(&access->tiling, &access->pieces, access->staging,
                                              !access->writes, access->is_file_backed);
    context_lock(access->registry->context);
    access_leave(access);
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

void access_close(struct access *access)
{
    assert(!access->in_use);
    if (access->is_open)
        DL_DELETE(access->registry->accesses, access);
    access->is_open = false;
    access->lease = NULL;
    access->owner = NULL;
}

void access_enter(struct access *access)
{
    assert(!access->in_use && !access->refusal);
    access->in_use = true;
    if (access->owner)
        access->owner->holds++;
    if (access->lease)
        access->lease->accesses_in_use++;
}

void access_leave(struct access *access)
{
    struct access_owner *owner = access->owner;
    tl_lease *lease = access->lease;
    assert(access->in_use);
    if (access->vector.has_faulted && !access->refusal) {
        access->refusal = REFUSAL_FAULT;
        access->refused.key = 0;
        if (owner)
            owner->ops->fail(owner, TL_ERR_IO, "its own memory " FAULT_CAUSE);
    }
    access->in_use = false;
    if (access->refusal && access->is_open) {
        access->owner = NULL;
        access->lease = NULL;
    }
    if ((access->refusal || access->is_awaited) && access->is_open)
        progress_wake_waiters(&access->registry->context->progress);
    if (lease)
        lease_release_access(lease);
    if (owner)
        owner->ops->release(owner);
}

static bool touches(const struct access *access, uint64_t key)
{
    for (size_t i = 0; i < access->pieces.count; i++) {
        if (access->pieces.at[i].key == key)
            return true;
    }
    return false;
}

bool accesses_use_region(const struct registry *registry, uint64_t key)
{
    const struct access *access = registry->accesses;
    while (access && !(access->in_use && touches(access, key)))
        access = access->next;
    return access;
}

static bool rebind_for(const struct access *access, const struct region_table *regions,
                       struct pieces *pieces)
{
    if (!pieces_rebind(regions, pieces, access->layout, access->gpu))
        return false;
    for (size_t i = 0; access->writes && i < pieces->count; i++) {
        if (region_by_key(regions, pieces->at[i].key)->flags & TL_REGION_READ_ONLY)
            return false;
    }
    return true;
}

/* Rebinds the access, if other regions cover it. A launched job is reading its pieces and is never
 * launched again, so it keeps the old key, for which deregistering waits. */
static bool outlives_region(const struct region_table *regions, struct access *access)
{
    if (!access->owner)
        return false;
    if (!access->is_for_kernel || !access->in_use)
        return rebind_for(access, regions, &access->pieces);
    struct pieces copy = access->pieces;
    access->is_awaited = true;
    return rebind_for(access, regions, &copy);
}

void accesses_revoke_region(struct registry *registry, const struct region *region)
{
    struct access *access;
    DL_FOREACH (registry->accesses, access) {
        if (access->refusal || !touches(access, region->key) ||
            outlives_region(&registry->regions, access))
            continue;
        access->refusal = REFUSAL_GONE;
        access->refused.key = access->lease ? 0 : region->key;
        char text[REGION_TEXT_SIZE], cause[REGION_TEXT_SIZE + 64];
        snprintf(cause, sizeof cause, "its own memory, %s, was deregistered",
                 region_format(region, text));
        if (access->owner)
            access->owner->ops->fail(access->owner, TL_ERR_STALE, cause);
    }
}

void accesses_revoke_lease(struct registry *registry, const tl_lease *lease, enum refusal refusal)
{
    struct access *access;
    DL_FOREACH (registry->accesses, access) {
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
        access->owner = NULL;
}

void accesses_revoke_owner(struct registry *registry, const struct access_owner *owner)
{
    struct access *access;
    DL_FOREACH (registry->accesses, access) {
        if (access->owner == owner)
            access_abandon(access);
    }
}
