#include "support/leases.h"

#include "wire/ticket.h"

tl_lease *lease;

struct terms whole_pool(void)
{
    return (struct terms){
        {0, 4 * KIB, 4 * KIB, POOL_SIZE / (4 * KIB)}, TL_LEASE_READ | TL_LEASE_WRITE, TL_FOREVER};
}

void release_lease(void)
{
    tl_lease_release(lease);
    lease = NULL;
}

struct stub grant_blocks(tl_layout *blocks, struct terms terms)
{
    release_lease();
    assert_ok(tl_lease_grant(blocks, terms.rights, terms.duration, terms.uses, &lease));
    struct stub ticket;
    memcpy(ticket.bytes, tl_lease_ticket(lease), sizeof ticket.bytes);
    return ticket;
}

struct stub grant(struct node *node, struct terms terms)
{
    return grant_blocks(layout_of(tl_agent_self(node->agent), node->main.id, terms.blocks), terms);
}

union granting {
    struct terms terms;
    struct stub ticket;
};

static void grant_there(struct node *node, void *argument)
{
    union granting *granting = argument;
    granting->ticket = grant(node, granting->terms);
}

struct stub child_grant(struct child *child, struct terms terms)
{
    union granting granting = {terms};
    CALL(child, grant_there, &granting);
    return granting.ticket;
}

tl_lease_info lease_info(tl_lease *of)
{
    tl_lease_info info;
    assert_ok(tl_lease_describe(of, &info, sizeof info));
    return info;
}

static void describe_there(struct node *node, void *info)
{
    (void)node;
    *(tl_lease_info *)info = lease_info(lease);
}

tl_lease_info child_lease_info(struct child *child)
{
    tl_lease_info info = {0};
    CALL(child, describe_there, &info);
    return info;
}

tl_layout *redeem(tl_peer *owner, struct stub ticket, tl_run run)
{
    tl_layout *layout;
    assert_ok(tl_layout_redeem(owner, ticket.bytes, sizeof ticket.bytes, &run, 1, &layout));
    return keep_layout(layout);
}

uint64_t key_in(struct stub ticket)
{
    struct ticket read;
    assert_ok(ticket_decode(ticket.bytes, sizeof ticket.bytes, &read));
    return read.key;
}

void revoke_and_refill(struct node *node, void *argument)
{
    tl_lease_revoke(lease);
    refill_main(node, argument);
}

void make_main_lease_only(struct node *node, void *argument)
{
    deregister_main(node, argument);
    assert_ok(pool_register(node->agent, &node->main, 0, node->main.size, TL_REGION_LEASE_ONLY,
                            "main", &node->main.id));
}
