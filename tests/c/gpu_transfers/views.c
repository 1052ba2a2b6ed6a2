/* Memory views from end to end: emulated kernels, the real proxy, and real peers. */
#include "emulation/emulation.h"
#include "standin/control.h"
#include "support/fixture.h"

#include <towline/device/primitives.h>

#define COUNTER 5 /* the first aligned word of a pool, where each element begins */
#define DATA 16
#define SLICE 100

struct errand {
    tl_device_view *view;
    tl_u64 element, slices;
    tl_device_status status;
};

/* Each slice is a put of its own, and the counter follows every tenth. */
static void put_slices(void *argument)
{
    struct errand *errand = argument;
    tl_group group = tl_block_group();
    tl_deadline deadline = tl_deadline_after(PATIENCE, 0);
    tl_request last = tl_request_ended(TL_DEVICE_OK);
    for (tl_u64 slice = 0; slice < errand->slices && last.status >= 0; slice++) {
        tl_u64 offset = DATA + slice * SLICE;
        last = tl_view_put(group, tl_view_at(errand->view, errand->element, offset - COUNTER),
                           (const void *)(us.main.address + offset), SLICE, deadline);
        if (last.status >= 0 && slice % 10 == 9)
            last = tl_view_add(group, tl_view_at(errand->view, errand->element, 0), 10, deadline);
    }
    tl_device_status status = tl_request_wait(group, last, deadline);
    if (tl_group_is_leader(group))
        errand->status = status;
}

static tl_view_info view_info(const tl_view *view)
{
    tl_view_info info;
    assert_ok(tl_view_describe(view, &info, sizeof info));
    return info;
}

static tl_device_status put(const tl_view *view, tl_u64 element, tl_u64 slices)
{
    struct errand errand = {(tl_device_view *)view_info(view).handle, element, slices};
    standin_expose(true);
    emulate((struct grid){.blocks = 1, .threads = 1, .warp_size = 32}, put_slices, &errand);
    standin_expose(false);
    return errand.status;
}

static tl_layout *element_in(tl_peer *owner)
{
    return layout_of(owner, region_named(owner, "main"), (tl_run){COUNTER, MIB, 0, 1});
}

static void assert_slices_arrived(struct child *child, uint64_t slices)
{
    uint8_t *expected = pool_pattern(&child->node.main);
    uint64_t counter;
    memcpy(&counter, expected + GUARD + COUNTER, sizeof counter);
    memcpy(expected + GUARD + COUNTER, &(uint64_t){counter + slices}, sizeof counter);
    memcpy(expected + GUARD + DATA, us.main.bytes + DATA, slices * SLICE);
    assert_child_holds(child, expected);
    free(expected);
}

TEST(a_view_spans_mapped_peers_distant_peers_and_holes)
{
    enum { SLICES = 5000 }; /* more commands than the ring has slots */
    open_pair("", "", POOL_SIZE);
    open_child(&bystander, "bystander", "transports=tcp", POOL_SIZE);
    tl_layout *layouts[] = {element_in(peer), NULL,
                            element_in(add_peer(child_metadata(&bystander))), element_in(self)};
    tl_view *view;
    assert_ok(tl_view_create(us.agent, 0, layouts, COUNT_OF(layouts), &view));
    assert_int_equal(view_info(view).elements, 4);
    assert_int_equal(view_info(view).proxied, 1);
    assert_contains(view_info(view).explanation, "element 2, of 'bystander'");
    assert_int_equal(put(view, 0, SLICES), TL_DEVICE_OK);
    assert_int_equal(put(view, 1, 1), TL_DEVICE_HOLE);
    assert_int_equal(put(view, 2, SLICES), TL_DEVICE_OK);
    assert_int_equal(put(view, 4, 1), TL_DEVICE_OUT_OF_RANGE);
    assert_slices_arrived(&them, SLICES);
    assert_slices_arrived(&bystander, SLICES);
    tl_view_release(view);
    assert_int_equal(standin_count(STANDIN_IPC_MAPPINGS), 0);
    assert_int_equal(standin_count(STANDIN_DEVICE_BYTES), 0);
}

TEST(memory_that_cannot_be_mapped_goes_through_the_proxy)
{
    open_pair("", "gpu_ipc=off", POOL_SIZE);
    tl_view *view;
    assert_ok(tl_view_create(us.agent, 0, &(tl_layout *){element_in(peer)}, 1, &view));
    assert_contains(view_info(view).explanation, "gpu_ipc");
    assert_int_equal(put(view, 0, 50), TL_DEVICE_OK);
    assert_slices_arrived(&them, 50);
    tl_view_release(view);
}

TEST(a_lost_peer_fails_its_own_commands_and_a_frozen_one_delays_no_other)
{
    open_pair("transports=tcp", "", POOL_SIZE);
    open_child(&bystander, "bystander", "", POOL_SIZE);
    tl_layout *layouts[] = {element_in(peer), element_in(add_peer(child_metadata(&bystander)))};
    tl_view *view;
    assert_ok(tl_view_create(us.agent, 0, layouts, COUNT_OF(layouts), &view));
    child_freeze(&them);
    tl_device_view *shared = standin_back_door((uintptr_t)view_info(view).handle);
    tl_proxy_command stuck = {0, TL_PROXY_PUT, 0, DATA, us.main.address, SLICE};
    require(tl_proxy_post(shared, &stuck, tl_deadline_after(PATIENCE, 0)) > 0);
    assert_int_equal(put(view, 1, 20), TL_DEVICE_OK);
    assert_slices_arrived(&bystander, 20);
    child_kill(&them);
    assert_int_equal(put(view, 0, 10), TL_DEVICE_FAILED);
    assert_int_equal(put(view, 1, 1), TL_DEVICE_OK);
    tl_agent_close(us.agent);
    assert_int_equal(put(view, 1, 1), TL_DEVICE_FAILED);
    tl_view_release(view);
}

TEST(an_add_never_follows_a_put_that_failed)
{
    open_pair("transports=tcp", "", POOL_SIZE);
    tl_view *view;
    assert_ok(tl_view_create(us.agent, 0, &(tl_layout *){element_in(peer)}, 1, &view));
    deregister_main(&us, NULL);
    assert_int_equal(put(view, 0, 10), TL_DEVICE_FAILED);
    assert_works(&us, peer);
    DO(&them, check_main_untouched);
    tl_view_release(view);
}

TEST(a_view_that_cannot_be_made_says_why)
{
    open_pair(SHORT_STALL, "", POOL_SIZE);
    tl_view *view;
    tl_layout *theirs = element_in(peer);
    assert_fails(tl_view_create(us.agent, 9, &theirs, 1, &view), TL_ERR_INVALID, "no GPU 9");
    tl_layout *many = layout_of(peer, them.node.main.id, (tl_run){0, 1, 1, 2 * MIB});
    assert_status(tl_view_create(us.agent, 0, &many, 1, &view), TL_ERR_LIMIT);
    tl_region_id host;
    assert_ok(tl_register(us.agent, &host, sizeof host, 0, NULL, &host));
    tl_layout *on_host = layout_of(self, host, (tl_run){0, 8, 0, 1});
    assert_fails(tl_view_create(us.agent, 0, &on_host, 1, &view), TL_ERR_INVALID, "not GPU memory");
    DO(&them, deregister_main);
    assert_fails(tl_view_create(us.agent, 0, &theirs, 1, &view), TL_ERR_STALE, "'them'");
    child_freeze(&them);
    assert_status(tl_view_create(us.agent, 0, &theirs, 1, &view), TL_ERR_STALLED);
    assert_int_equal(standin_count(STANDIN_DEVICE_BYTES), 0);
}

/* Pinning memory would wait for the kernel that waits for the proxy. */
TEST(the_proxy_pins_no_memory_however_much_it_moves)
{
    open_pair("transports=tcp streams=2", "", 32 * MIB);
    tl_view *view;
    assert_ok(tl_view_create(us.agent, 0, &(tl_layout *){element_in(peer)}, 1, &view));
    int64_t pinned = standin_count(STANDIN_PINNED_BYTES);
    standin_hold_work(true);
    tl_transfer *write = main_transfer(WRITE, 0, 32 * MIB);
    assert_ok(tl_transfer_post(write));
    assert_status(tl_transfer_wait(write, 100 * MILLISECOND), TL_PENDING);
    standin_hold_work(false);
    assert_ends(write, TL_OK);
    assert_int_equal(standin_count(STANDIN_PINNED_BYTES), pinned);
    tl_view_release(view);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_view_spans_mapped_peers_distant_peers_and_holes),
        CASE(memory_that_cannot_be_mapped_goes_through_the_proxy),
        CASE(a_lost_peer_fails_its_own_commands_and_a_frozen_one_delays_no_other),
        CASE(an_add_never_follows_a_put_that_failed),
        CASE(the_proxy_pins_no_memory_however_much_it_moves),
        CASE(a_view_that_cannot_be_made_says_why),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
