/* The calls on leases and tickets that need a peer. region/lease.c has the others. */
#include "region/lease.h"
#include "transfer/pairing.h"
#include "transfer/peer.h"

static tl_status check_terms(const tl_layout *blocks, uint32_t rights)
{
    if (!rights || rights & ~(uint32_t)(TL_LEASE_READ | TL_LEASE_WRITE))
        return FAIL(TL_ERR_INVALID, "a lease is for reading, writing or both, and %#x is none",
                    rights);
    if (!peer_is_self(layout_peer(blocks)) || layout_is_leased(blocks))
        return FAIL(TL_ERR_INVALID, "an agent leases only memory that it has registered itself");
    if (blocks->block_size == MIXED_SIZES)
        return FAIL(TL_ERR_INVALID, "a lease's blocks are of one size; grant one for each size");
    if (!layout_is_in_one_place(blocks))
        return FAIL(TL_ERR_INVALID,
                    "a lease's blocks are all on the host or all on one GPU; grant one for each");
    return rights & TL_LEASE_WRITE ? pairing_check_writable(blocks) : TL_OK;
}

tl_status tl_lease_grant(tl_layout *blocks, uint32_t rights, int64_t duration, uint64_t uses,
                         tl_lease **result)
{
    REQUIRE(blocks && result);
    const tl_peer *self = layout_peer(blocks);
    return check_terms(blocks, rights)
               ?: lease_grant(self->registry, self->incarnation, blocks, rights, duration, uses,
                              result);
}

tl_status ticket_read(tl_peer *owner, const void *bytes, size_t size, struct ticket *ticket)
{
    tl_status status = ticket_decode(bytes, size, ticket) ?: peer_enter(owner);
    if (status)
        return status;
    context_unlock(owner->context);
    if (owner->ops->has_addresses &&
        !memcmp(ticket->owner, owner->incarnation, sizeof ticket->owner))
        return TL_OK;
    return FAIL(TL_ERR_STALE,
                "the ticket is not from '%s' as its loaded metadata describes it: it is another "
                "agent's, or that one has restarted",
                owner->name);
}

tl_status tl_ticket_describe(tl_peer *owner, const void *bytes, size_t size, tl_ticket_info *result,
                             size_t result_size)
{
    REQUIRE(owner && result);
    REQUIRE(bytes || !size);
    struct ticket ticket;
    tl_status status = ticket_read(owner, bytes, size, &ticket);
    if (status)
        return status;
    tl_ticket_info info = {ticket.bytes, ticket.rights, TL_REGION_GPU(ticket.flags)};
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
