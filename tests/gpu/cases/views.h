/* Memory views: both routes, bad places, failures, and a ring that wraps and fills. */
#pragma once

#include "view_host.h"

#define AT(element, offset) tl_view_at(&viewer->view, element, offset)
#define PUT_SIZE 3001

KERNEL put_by_each_route(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    tl_group group = group_of(viewer->scope);
    const unsigned char *source = (const unsigned char *)viewer->host->source;
    tl_deadline deadline = patiently();
    for (tl_u32 routes = 0; routes < 4; routes++) {
        tl_u32 element = routes / 2, counter = routes % 2, offset = 9 + counter * 4000;
        tl_request request = tl_view_put_signal(group, AT(element, offset), source + routes,
                                                PUT_SIZE, AT(counter, 0), 5, deadline);
        expect(viewer, request.status == (counter == MAPPED ? TL_DEVICE_OK : TL_DEVICE_PENDING));

        const tl_u64 *signal = counter == MAPPED ? viewer->mapped : viewer->host->proxied;
        const tl_u64 *data = element == MAPPED ? viewer->mapped : viewer->host->proxied;
        expect(viewer,
               tl_signal_wait(group, signal, TL_CMP_EQ, 5 + 5 * element, deadline) == TL_DEVICE_OK);
        for (tl_u32 i = group.rank; i < PUT_SIZE; i += group.size)
            expect(viewer, ((const unsigned char *)data)[offset + i] == source[routes + i]);
        expect(viewer, tl_request_wait(group, request, deadline) == TL_DEVICE_OK);
    }
}

TEST(a_views_signal_follows_its_put_by_any_pair_of_routes)
{
    for (unsigned scope = 0; scope < SCOPES; scope++) {
        struct viewer *viewer = open_view(scope, true);
        launch(put_by_each_route, 1, threads_for(scope), viewer, sizeof *viewer);
        close_view(viewer, 4);
    }
}

KERNEL aim_badly(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    tl_group group = tl_warp_group();
    const void *source = viewer->host->source;
    tl_deadline deadline = patiently();
    for (tl_u32 element = MAPPED; element <= PROXIED; element++) {
        const tl_view_place places[] = {AT(element, ELEMENT_SIZE - 7), AT(element, ~0ull - 7),
                                        AT(ELEMENTS, 0), AT((1ull << 32) + element, 0),
                                        AT(HOLE, 0)};
        for (int i = 0; i < 5; i++) {
            tl_view_place bad = places[i], good = AT(element, 0);
            tl_device_status why = bad.element == HOLE ? TL_DEVICE_HOLE : TL_DEVICE_OUT_OF_RANGE;
            expect(viewer, !tl_view_pointer(bad, 8));
            expect(viewer,
                   tl_view_put_signal(group, bad, source, 8, good, 1, deadline).status == why);
            expect(viewer,
                   tl_view_put_signal(group, good, source, 8, bad, 1, deadline).status == why);
            expect(viewer, tl_request_status(group, tl_view_add(group, bad, 1, deadline)) == why);
        }
        expect(viewer, tl_view_check(AT(element, 1), ~0ull) == TL_DEVICE_OUT_OF_RANGE);
        expect(viewer,
               tl_view_add(group, AT(element, 4), 1, deadline).status == TL_DEVICE_MISALIGNED);
        expect(viewer, tl_view_put(group, AT(element, ELEMENT_SIZE), source, 0, deadline).status ==
                           TL_DEVICE_OK);
    }
    expect(viewer, tl_view_pointer(AT(MAPPED, 16), ELEMENT_SIZE - 16) == viewer->mapped + 2);
    expect(viewer, !tl_view_pointer(AT(PROXIED, 16), 8));
}

TEST(a_bad_place_is_refused_with_no_effect)
{
    struct viewer *viewer = open_view(TL_SCOPE_WARP, true);
    launch(aim_badly, 1, warp_size(), viewer, sizeof *viewer);
    close_view(viewer, 0);
    assert_same_bytes(viewer->mapped, pinned(ELEMENT_SIZE), ELEMENT_SIZE);
}

KERNEL follow_requests(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    tl_group group = group_of(viewer->scope);
    const void *source = viewer->host->source;
    tl_deadline deadline = patiently();
    tl_request good = tl_view_put(group, AT(PROXIED, 0), source, 64, deadline);
    tl_request bad = tl_view_put(group, AT(BROKEN, 0), source, 64, deadline);
    expect(viewer, tl_request_status(group, good) == TL_DEVICE_PENDING);
    expect(viewer, tl_request_wait(group, bad, briefly()) == TL_DEVICE_TIMED_OUT);

    tl_signal(group, &viewer->host->serving, TL_SIGNAL_SET, 1);
    expect(viewer, tl_request_wait(group, bad, deadline) == TL_DEVICE_FAILED);
    expect(viewer, tl_request_status(group, good) == TL_DEVICE_OK);
    bad = tl_view_put_signal(group, AT(BROKEN, 0), source, 64, AT(MAPPED, 0), 1, deadline);
    expect(viewer, bad.status == TL_DEVICE_FAILED && viewer->mapped[0] == 0);

    /* A later failure does not change an earlier command's outcome. */
    expect(viewer, tl_proxy_outcome(&viewer->host->progress[BROKEN], 1) == TL_DEVICE_OK);
}

TEST(a_request_reports_its_own_outcome)
{
    for (unsigned scope = 0; scope < SCOPES; scope++) {
        struct viewer *viewer = open_view(scope, false);
        launch(follow_requests, 1, threads_for(scope), viewer, sizeof *viewer);
        close_view(viewer, 3);
    }
}

/* Each thread adds to its own counter, and counts in `mapped` the adds that were accepted. */
KERNEL flood_ring(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    tl_group group = tl_thread_group();
    bool serving = tl_load_acquire(&viewer->host->serving);
    tl_deadline deadline = serving ? patiently() : briefly();
    for (tl_u32 round = 0; round < viewer->rounds; round++) {
        tl_request request = tl_view_add(group, AT(PROXIED, 8 * group.index), 1, deadline);
        if (request.status != TL_DEVICE_PENDING) {
            expect(viewer, !serving && request.status == TL_DEVICE_TIMED_OUT);
            break;
        }
        viewer->mapped[group.index]++;
    }
}

TEST(a_full_ring_refuses_commands_then_drains_and_wraps)
{
    const unsigned blocks = 2, threads = 32;
    struct viewer *viewer = open_view(TL_SCOPE_THREAD, false);
    viewer->rounds = TL_PROXY_SLOTS + 1;
    launch(flood_ring, blocks, threads, viewer, sizeof *viewer);
    __atomic_store_n(&viewer->host->serving, 1, __ATOMIC_RELEASE);
    viewer->rounds = 150;
    launch(flood_ring, blocks, threads, viewer, sizeof *viewer);
    close_view(viewer, TL_PROXY_SLOTS + blocks * threads * viewer->rounds);
    assert_same_bytes(viewer->host->proxied, viewer->mapped, ELEMENT_SIZE);
}
