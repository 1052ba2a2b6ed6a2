/* A kind of store that the library has never heard of: ram.c, in the folder RAM_PLUGIN_DIR. */
#include "support/fixture.h"

TEST(a_plugin_is_found_by_its_kind_and_carries_transfers)
{
    open_us("", POOL_SIZE);
    tl_peer *store;
    assert_fails(tl_store_open(us.agent, "ram", NULL, 0, &store), TL_ERR_INVALID, "no store 'ram'");
    setenv("TOWLINE_PLUGIN_DIR", RAM_PLUGIN_DIR, 1);
    assert_fails(tl_store_open(us.agent, "../ram", NULL, 0, &store), TL_ERR_INVALID, "no store");
    assert_ok(tl_store_open(us.agent, "ram", NULL, 0, &store));
    tl_region_info item;
    assert_fails(tl_store_register(store, "empty", TL_ITEM_WRITE, 0, &item, sizeof item), TL_ERR_IO,
                 "needs a size");
    assert_ok(tl_store_register(store, "item", TL_ITEM_WRITE, MIB, &item, sizeof item));
    tl_transfer *write =
        keep_transfer(transfer_between(self, us.main.id, 0, store, item.id, 0, MIB));
    assert_ok(run(write));
    assert_string_equal(transfer_info(write).transport, "ram");
    assert_ok(run(keep_transfer(transfer_between(store, item.id, 0, self, us.main.id, MIB, MIB))));
    assert_same_bytes(us.main.bytes + MIB, us.main.bytes, MIB);
    tl_peer_release(store);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_plugin_is_found_by_its_kind_and_carries_transfers),
    };
    return RUN_SUITE(tests, "shm");
}
