/* NIXL's device API, as its clients call it. Unlike the other cases, this is C++ only. */
#pragma once

#include "../../../compat/include/nixl_device.cuh"
#include "view_host.h"

template <nixl_gpu_level_t level> TL_DEVICE nixl_status_t finish(nixlGpuXferStatusH &record)
{
    tl_deadline deadline = patiently();
    nixl_status_t status = NIXL_IN_PROG;
    while (status == NIXL_IN_PROG &&
           tl_group_all(towline_nixl::group<level>(), tl_nanoseconds() < deadline.at))
        status = nixlGpuGetXferStatus<level>(record);
    return status;
}

template <nixl_gpu_level_t level> KERNEL call_as_nixl(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    tl_view_element only = {(tl_u64)viewer->host->source, ELEMENT_SIZE, TL_ROUTE_MAPPED, 0};
    tl_device_view local = {1, &only, nullptr, nullptr, 0, 0};
    nixlMemViewH remote = &viewer->view;
    nixlMemViewElem source{&local, 0, 3};
    nixlGpuXferStatusH record;

    for (size_t element = MAPPED; element <= PROXIED; element++) {
        expect(viewer, nixlPut<level>(source, {remote, element, 8}, 1000, 77,
                                      nixl_gpu_flags::defer) == NIXL_IN_PROG);
        expect(viewer,
               nixlAtomicAdd<level>(9, {remote, element, 0}, 77, 0, &record) == NIXL_IN_PROG);
        expect(viewer, finish<level>(record) == NIXL_SUCCESS);
    }
    expect(viewer, nixlPut<level>(source, {remote, BROKEN, 0}, 8, 0, 0, &record) == NIXL_IN_PROG);
    expect(viewer, finish<level>(record) == NIXL_ERR_BACKEND);
    expect(viewer, nixlPut<level>(source, {remote, MAPPED, 0}, ELEMENT_SIZE) == NIXL_ERR_BACKEND);
    expect(viewer, nixlAtomicAdd(1, {remote, HOLE, 0}, 0, 0, &record) == NIXL_ERR_BACKEND);
    expect(viewer, nixlGpuGetXferStatus(record) == NIXL_ERR_BACKEND);
    expect(viewer, nixlGetPtr(remote, MAPPED) == viewer->mapped);
    expect(viewer, !nixlGetPtr(remote, PROXIED) && !nixlGetPtr(remote, HOLE));
}

template <nixl_gpu_level_t level> static void check_level(unsigned scope)
{
    struct viewer *viewer = open_view(scope, true);
    launch(call_as_nixl<level>, 1, threads_for(scope), viewer, sizeof *viewer);
    close_view(viewer, 3);
    require(viewer->mapped[0] == 9 && viewer->host->proxied[0] == 9);
    assert_same_bytes(viewer->mapped + 1, (char *)viewer->host->source + 3, 1000);
    assert_same_bytes(viewer->host->proxied, viewer->mapped, ELEMENT_SIZE);
}

TEST(nixl_calls_work_at_each_level)
{
    check_level<nixl_gpu_level_t::THREAD>(TL_SCOPE_THREAD);
    check_level<nixl_gpu_level_t::WARP>(TL_SCOPE_WARP);
    check_level<nixl_gpu_level_t::BLOCK>(TL_SCOPE_BLOCK);
}
