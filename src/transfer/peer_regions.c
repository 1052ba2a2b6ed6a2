/* What an agent remembers of a peer's regions. Metadata may arrive in any order; snapshots say
 * which is newer. */
#include "transfer/peer.h"

/* Looking for regions that have gone takes a pass over the table, so it waits until this many, and
 * this share of the table, have been added. */
#define SWEEP_AFTER 16
#define SWEEP_SHARE 64

static void discard(tl_peer *peer, struct region *region)
{
    region_table_remove(&peer->loaded, region);
    peer->dispatcher->remembered_regions--;
    free(region);
}

/* Takes the region unless the table knows better. False without memory. */
static bool merge(tl_peer *peer, struct region **offered)
{
    struct region_table *table = &peer->loaded;
    struct region *region = *offered, *known = region_by_key(table, region->key);
    if (known) {
        known->seen = MAX(known->seen, region->seen);
        return true;
    }
    /* Names are unique among live regions, so of two namesakes the older is gone. */
    struct region *namesake = *region->name ? region_by_name(table, region->name) : NULL;
    if (namesake && namesake->seen > region->seen)
        return true;
    if (namesake)
        discard(peer, namesake);
    /* The owner cannot have this many, so some have gone in gaps that no metadata named. */
    if (region_table_count(table) >= TL_MAX_REGIONS)
        discard(peer, table->by_key);
    if (!region_table_add(table, region))
        return false;
    peer->dispatcher->remembered_regions++;
    peer->unswept++;
    *offered = NULL;
    return true;
}

/* Drops the regions that the metadata shows to have gone. */
static void sweep(tl_peer *peer, const struct metadata *metadata)
{
    peer->unswept = 0;
    heard_gaps_sort(&peer->gaps);
    struct region *region, *next;
    HASH_ITER (by_key, peer->loaded.by_key, region, next) {
        if (metadata->is_full ? region->seen < metadata->snapshot
                              : region->is_gone || heard_gaps_hold(&peer->gaps, region->serial))
            discard(peer, region);
    }
    heard_gaps_clear(&peer->gaps);
}

static tl_status check_room(const tl_peer *peer, const struct metadata *metadata)
{
    size_t replaced = metadata->is_full ? region_table_count(&peer->loaded) : 0;
    if (peer->dispatcher->remembered_regions - replaced + metadata->region_count <=
        TL_MAX_PEERS_REGIONS)
        return TL_OK;
    return FAIL(TL_ERR_LIMIT,
                "agent '%s' remembers at most %d regions of all its peers, and '%s' would add %zu; "
                "remove some peers",
                peer->context->name, TL_MAX_PEERS_REGIONS, peer->name, metadata->region_count);
}

tl_status peer_merge_regions(tl_peer *peer, struct metadata *metadata)
{
    if (metadata->snapshot < peer->full_snapshot)
        return TL_OK;
    heard_gaps_add(&peer->gaps, &metadata->gaps);
    if (!metadata->is_full && metadata->gaps.count &&
        ++peer->unswept >= MAX(SWEEP_AFTER, region_table_count(&peer->loaded) / SWEEP_SHARE))
        sweep(peer, metadata);
    tl_status status = check_room(peer, metadata);
    for (size_t i = 0; i < metadata->region_count && !status; i++) {
        if (!merge(peer, &metadata->regions[i]))
            status = FAIL_NO_MEMORY("a peer's regions");
    }
    if (!status && metadata->is_full) {
        peer->full_snapshot = metadata->snapshot;
        sweep(peer, metadata);
    }
    return status;
}
