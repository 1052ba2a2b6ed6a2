/* Frames from an initiator that has the token, to a live agent. */
#include "script.h"
#include "support/forge.h"

#define SIZE (32 * KIB)

static uint64_t lease_key(const tl_lease *lease)
{
    uint64_t key;
    memcpy(&key, (const char *)tl_lease_ticket(lease) + 8 + TL_INCARNATION_SIZE, sizeof key);
    return key;
}

static tl_lease *grant(tl_run run, uint32_t rights, uint64_t uses)
{
    tl_layout *blocks;
    tl_lease *lease;
    assert_ok(tl_layout_create(tl_agent_self(us.agent), us.main.id, &run, 1, &blocks));
    assert_ok(tl_lease_grant(blocks, rights, TL_FOREVER, uses, &lease));
    tl_layout_release(blocks);
    return lease;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static struct contact contact;
    static tl_region_id read_only;
    if (!us.agent) {
        choose_setup("shm");
        node_open(&us, &(struct config){"target", "log=off notification_backlog=16", SIZE});
        assert_ok(
            pool_register(us.agent, &us.spare, 0, SIZE, TL_REGION_READ_ONLY, NULL, &read_only));
        contact = contact_in(agent_metadata(us.agent));
    }
    tl_lease *leases[] = {grant((tl_run){0, 100, 300, 50}, TL_LEASE_READ | TL_LEASE_WRITE, 0),
                          grant((tl_run){0, SIZE, 0, 1}, TL_LEASE_READ, 1)};
    const uint64_t words[SCRIPT_WORDS] = {
        us.main.address,      us.main.id,           us.spare.address, read_only, SIZE,
        lease_key(leases[0]), lease_key(leases[1]), UINT64_MAX};
    struct reader input = {bytes, size};
    struct raw_link link = raw_dial(&contact, read_u8(&input) & 1);
    raw_open_stream(&link, true);
    send_script(&link, &input, words);
    tl_lease_release(leases[0]);
    tl_lease_release(leases[1]);
    assert_guards_untouched(&us.main);
    assert_pool_untouched(&us.spare);
    return 0;
}
