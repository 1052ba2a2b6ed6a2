/* The owner's calls on a lease, and bad input to leases and tickets. */
#include "exec/rdma/lease_map.h"
#include "transfer/peer.h"

#include "support/arrays.h"
#include "support/leases.h"

#define BOTH (TL_LEASE_READ | TL_LEASE_WRITE)

TEST(renewing_moves_the_expiry_until_the_lease_has_ended)
{
    open_us("", POOL_SIZE);
    grant(&us, whole_pool());
    assert_int_equal(lease_info(lease).expires_at, TL_FOREVER);
    assert_int_equal(lease_info(lease).bytes, POOL_SIZE);
    int64_t before = clock_now();
    assert_ok(tl_lease_renew(lease, 1000 * SECOND));
    assert_in_range(lease_info(lease).expires_at, before + 1000 * SECOND,
                    clock_now() + 1000 * SECOND);
    assert_status(tl_lease_wait(lease, MILLISECOND), TL_PENDING);
    assert_fails(tl_lease_renew(lease, 0), TL_ERR_INVALID, "positive time");
    assert_ok(tl_lease_renew(lease, 1));
    assert_fails(tl_lease_renew(lease, SECOND), TL_ERR_LEASE_ENDED, "has expired");
    tl_lease_revoke(lease);
    assert_int_equal(lease_info(lease).state, TL_LEASE_EXPIRED);
}

TEST(a_queue_hears_of_each_end_and_closing_revokes)
{
    open_us("", POOL_SIZE);
    tl_queue *queue;
    assert_ok(tl_queue_create(us.agent, &queue));
    tl_layout *one = main_blocks(8, 1);
    tl_lease *leases[3];
    for (uint64_t i = 0; i < COUNT_OF(leases); i++) {
        assert_ok(tl_lease_grant(one, BOTH, i ? TL_FOREVER : MILLISECOND, 0, &leases[i]));
        assert_ok(tl_queue_watch_lease(queue, leases[i], i));
    }
    for (uint64_t i = 0, tag; i < COUNT_OF(leases); i++) {
        if (i == 1)
            tl_lease_revoke(leases[i]);
        if (i == 2)
            tl_agent_close(us.agent);
        require(is_readable(tl_queue_fd(queue), PATIENCE));
        assert_ok(tl_queue_take(queue, &tag));
        assert_int_equal(tag, i);
        assert_status(tl_queue_take(queue, &tag), TL_PENDING);
        assert_int_equal(lease_info(leases[i]).state, i ? TL_LEASE_REVOKED : TL_LEASE_EXPIRED);
    }
    tl_queue_release(queue);
    assert_status(tl_lease_renew(leases[2], SECOND), TL_ERR_CLOSED);
    assert_status(tl_lease_grant(one, BOTH, SECOND, 0, &lease), TL_ERR_CLOSED);
    node_close(&us);
    for (size_t i = 0; i < COUNT_OF(leases); i++)
        tl_lease_release(leases[i]);
}

TEST(leases_are_limited_until_they_are_released)
{
    if (IS_SANITIZED)
        skip_because("a million leases take too long under a sanitizer");
    open_us("", POOL_SIZE);
    tl_layout *one = main_blocks(8, 1);
    tl_lease **leases = allocate(TL_MAX_LEASES * sizeof(tl_lease *));
    for (size_t i = 0; i < TL_MAX_LEASES; i++)
        assert_ok(tl_lease_grant(one, BOTH, TL_FOREVER, 0, &leases[i]));
    assert_fails(tl_lease_grant(one, BOTH, SECOND, 0, &lease), TL_ERR_LIMIT, "at most 1048576");
    for (size_t i = 0; i < TL_MAX_LEASES; i++)
        tl_lease_release(leases[i]);
    assert_ok(tl_lease_grant(one, BOTH, SECOND, 0, &lease));
    free(leases);
}

TEST(bad_terms_are_refused)
{
    open_pair("", "", POOL_SIZE);
    tl_layout *some = main_blocks(8, 4), *mixed = both_of(some, main_blocks(9, 1));
    tl_lease *made;
    assert_fails(tl_lease_grant(some, 0, SECOND, 0, &made), TL_ERR_INVALID, "reading, writing");
    assert_fails(tl_lease_grant(some, 4, SECOND, 0, &made), TL_ERR_INVALID, "reading, writing");
    assert_fails(tl_lease_grant(some, BOTH, -2, 0, &made), TL_ERR_INVALID, "positive time");
    assert_fails(tl_lease_grant(mixed, BOTH, SECOND, 0, &made), TL_ERR_INVALID, "one size");
    tl_layout *theirs = layout_of(peer, them.node.main.id, (tl_run){0, 8, 0, 1});
    tl_layout *leased = redeem(self, grant(&us, whole_pool()), (tl_run){0, 8, 0, 1});
    assert_fails(tl_lease_grant(theirs, BOTH, SECOND, 0, &made), TL_ERR_INVALID, "itself");
    assert_fails(tl_lease_grant(leased, BOTH, SECOND, 0, &made), TL_ERR_INVALID, "itself");
    tl_region_id id;
    assert_ok(pool_register(us.agent, &us.main, 0, 8, TL_REGION_READ_ONLY | TL_REGION_LEASE_ONLY,
                            NULL, &id));
    assert_fails(tl_lease_grant(layout_of(self, id, (tl_run){0, 8, 0, 1}), BOTH, SECOND, 0, &made),
                 TL_ERR_DENIED, "read-only");
    void *metadata;
    assert_fails(tl_metadata_export_partial(us.agent, &id, 1, &metadata, &(size_t){0}),
                 TL_ERR_DENIED, "lease-only");
    tl_layout *alike;
    assert_ok(tl_layout_slice(mixed, 0, 4, 1, &alike));
    grant_blocks(keep_layout(alike), whole_pool());
}

TEST(a_bad_ticket_or_use_of_one_is_refused)
{
    open_pair("", "", POOL_SIZE);
    struct stub ticket =
        child_grant(&them, (struct terms){{0, 8, 16, 4}, TL_LEASE_READ, TL_FOREVER});
    tl_ticket_info info;
    assert_ok(tl_ticket_describe(peer, ticket.bytes, TL_TICKET_SIZE, &info, sizeof info));
    require(info.bytes == 32 && info.rights == TL_LEASE_READ && info.gpu == -1);
    tl_layout *layout;
    for (size_t bit = 0; bit < (size_t)8 * TL_TICKET_SIZE; bit++) {
        struct stub damaged = ticket;
        damaged.bytes[bit / 8] ^= 1U << bit % 8;
        assert_status(tl_layout_redeem(peer, damaged.bytes, TL_TICKET_SIZE, NULL, 0, &layout),
                      TL_ERR_METADATA);
        assert_status(tl_layout_redeem(peer, ticket.bytes, bit / 8, NULL, 0, &layout),
                      TL_ERR_METADATA);
    }
    assert_fails(tl_layout_redeem(self, ticket.bytes, TL_TICKET_SIZE, NULL, 0, &layout),
                 TL_ERR_STALE, "not from 'us'");
    assert_fails(
        tl_layout_redeem(peer, ticket.bytes, TL_TICKET_SIZE, &(tl_run){1, 8, 8, 4}, 1, &layout),
        TL_ERR_RANGE, "outside the lease");
    assert_ok(tl_layout_redeem(peer, ticket.bytes, TL_TICKET_SIZE, NULL, 0, &layout));
    keep_layout(layout);
    tl_transfer *transfer;
    assert_fails(tl_transfer_create(main_blocks(32, 1), layout, &transfer), TL_ERR_DENIED,
                 "not for writing");
    tl_layout *own = redeem(self, grant(&us, whole_pool()), (tl_run){0, 32, 0, 1});
    assert_fails(tl_transfer_create(layout, own, &transfer), TL_ERR_INVALID, "opposite a lease");
    assert_fails(tl_layout_join((tl_layout *[]){own, main_blocks(8, 1)}, 2, &layout),
                 TL_ERR_INVALID, "same lease");
    assert_ok(run(transfer_of(both_of(layout, layout), main_blocks(32, 2))));
}

/* Every piece is checked, so a damaged map can only lead to other registered memory. */
static void assert_within_a_pool(const tl_layout *map)
{
    const struct run *run = map->table.runs;
    for (int i = 0; i < 20 && map->bytes; i++) {
        struct piece piece = layout_peek(map, layout_seek(map, random_below(map->bytes)), &run);
        const struct pool *pool = piece.key == us.main.id ? &us.main : &us.spare;
        require(piece.address - pool->address <= pool->size - piece.size);
    }
}

TEST(a_map_comes_back_whole_and_a_damaged_one_stays_in_bounds)
{
    open_us("", POOL_SIZE);
    for (int round = 0; round < 300; round++) {
        struct array pair[2];
        random_arrays(pair);
        tl_layout *blocks = layout_of(self, us.main.id, pair->blocks), *chosen;
        uint64_t last = pair->blocks.count - 1;
        assert_ok(round % 2 ? tl_layout_select(blocks, (uint64_t[]){last, 0}, 2, TL_UINT64, &chosen)
                            : tl_layout_slice(blocks, last, last + 1, -1, &chosen));
        blocks = round % 3 ? array_layout(pair, keep_layout(chosen)) : keep_layout(chosen);
        require(lease_has_map(
            &(tl_lease){.registry = layout_peer(blocks)->registry, .blocks = blocks}));
        size_t size;
        uint8_t *bytes = lease_map_encode(blocks, &size);
        tl_layout *map = keep_layout(lease_map_decode(self, bytes, size));
        require(map && map->bytes == blocks->bytes);
        const struct run *runs[] = {blocks->table.runs, map->table.runs};
        for (int i = 0; i < 20; i++) {
            struct cursor at = layout_seek(blocks, random_below(blocks->bytes));
            struct piece pieces[] = {layout_peek(blocks, at, runs), layout_peek(map, at, runs + 1)};
            assert_same_bytes(pieces, pieces + 1, sizeof *pieces);
        }
        require(!lease_map_decode(self, bytes, random_below(size)));
        for (int damage = 0; damage < 30; damage++) {
            size_t at = random_below(size);
            uint8_t sound = bytes[at];
            bytes[at] ^= 1U << random_below(8);
            if ((map = lease_map_decode(self, bytes, size)))
                assert_within_a_pool(map);
            tl_layout_release(map);
            bytes[at] = sound;
        }
        free(bytes);
    }
}

TEST(an_agent_that_redeems_its_own_ticket_is_refused_an_overlap)
{
    open_us("", POOL_SIZE);
    struct stub ticket = grant(&us, (struct terms){{8000, 1000, 2000, 4}, BOTH, TL_FOREVER});
    tl_layout *leased = redeem(self, ticket, (tl_run){0, 4000, 0, 1});
    tl_layout *across = layout_of(self, us.main.id, (tl_run){14500, 4000, 0, 1});
    tl_transfer *refused;
    assert_fails(tl_transfer_create(leased, across, &refused), TL_ERR_INVALID, "overlap");
    assert_fails(tl_transfer_create(across, leased, &refused), TL_ERR_INVALID, "overlap");
    tl_layout *between = layout_of(self, us.main.id, (tl_run){9000, 1000, 2000, 4});
    assert_ok(run(transfer_of(leased, between)));
    assert_same_bytes(us.main.bytes + 15000, us.main.bytes + 14000, 1000);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(renewing_moves_the_expiry_until_the_lease_has_ended),
        CASE(a_queue_hears_of_each_end_and_closing_revokes),
        CASE(leases_are_limited_until_they_are_released),
        CASE(a_map_comes_back_whole_and_a_damaged_one_stays_in_bounds),
        CASE(bad_terms_are_refused),
        CASE(a_bad_ticket_or_use_of_one_is_refused),
        CASE(an_agent_that_redeems_its_own_ticket_is_refused_an_overlap),
    };
    return RUN_SUITE(tests, "shm");
}
