/* NIXL's device API on Towline's memory views. This is not NVIDIA's header, and it needs Towline's
 * include folder on the path too.
 *
 * A view has one ordered queue, so channels and `defer` change nothing. Unlike NIXL, it checks
 * bounds, and a call that finds that queue full for NIXL_DEVICE_TIMEOUT_NS fails.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <towline/device/view.h>

#ifndef NIXL_DEVICE_TIMEOUT_NS
#define NIXL_DEVICE_TIMEOUT_NS 30000000000ull
#endif

/* Of the errors, these calls return only NIXL_ERR_BACKEND. */
enum nixl_status_t {
    NIXL_IN_PROG = 1,
    NIXL_SUCCESS = 0,
    NIXL_ERR_NOT_POSTED = -1,
    NIXL_ERR_INVALID_PARAM = -2,
    NIXL_ERR_BACKEND = -3,
    NIXL_ERR_NOT_FOUND = -4,
    NIXL_ERR_MISMATCH = -5,
    NIXL_ERR_NOT_ALLOWED = -6,
    NIXL_ERR_REPOST_ACTIVE = -7,
    NIXL_ERR_UNKNOWN = -8,
    NIXL_ERR_NOT_SUPPORTED = -9,
};

enum class nixl_gpu_level_t : uint64_t { THREAD, WARP, BLOCK, GRID };

namespace nixl_gpu_flags
{
constexpr uint64_t defer = 1;
}

/* Points to a tl_device_view. */
using nixlMemViewH = void *;

struct nixlMemViewElem {
    nixlMemViewH mvh;
    size_t index;
    size_t offset;
};

struct nixlGpuXferStatusH {
    tl_request request;
};

namespace towline_nixl
{

template <nixl_gpu_level_t level> TL_DEVICE tl_group group()
{
    static_assert(level != nixl_gpu_level_t::GRID, "Towline has no GRID level; use BLOCK");
    if (level == nixl_gpu_level_t::THREAD)
        return tl_thread_group();
    return level == nixl_gpu_level_t::WARP ? tl_warp_group() : tl_block_group();
}

TL_DEVICE tl_view_place place(const nixlMemViewElem &element)
{
    return tl_view_at(static_cast<tl_device_view *>(element.mvh), element.index, element.offset);
}

TL_DEVICE tl_deadline deadline()
{
    return tl_deadline_after(NIXL_DEVICE_TIMEOUT_NS, nullptr);
}

/* Callers compare with exactly NIXL_IN_PROG, even when the operation has already ended. */
TL_DEVICE nixl_status_t report(tl_group group, tl_request request, nixlGpuXferStatusH *record)
{
    if (record) {
        /* The threads may share one record or each have their own, so they all write it. */
        tl_group_sync(group);
        record->request = request;
        tl_group_sync(group);
    }
    return request.status < 0 ? NIXL_ERR_BACKEND : NIXL_IN_PROG;
}

} // namespace towline_nixl

template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
TL_DEVICE nixl_status_t nixlPut(const nixlMemViewElem &src, const nixlMemViewElem &dst, size_t size,
                                unsigned /* channel_id */ = 0, uint64_t /* flags */ = 0,
                                nixlGpuXferStatusH *xfer_status = nullptr)
{
    tl_group group = towline_nixl::group<level>();
    const void *from = tl_view_pointer(towline_nixl::place(src), size);
    tl_request request = tl_request_ended(TL_DEVICE_OUT_OF_RANGE);
    if (from)
        request =
            tl_view_put(group, towline_nixl::place(dst), from, size, towline_nixl::deadline());
    return towline_nixl::report(group, request, xfer_status);
}

template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
TL_DEVICE nixl_status_t nixlAtomicAdd(uint64_t value, const nixlMemViewElem &counter,
                                      unsigned /* channel_id */ = 0, uint64_t /* flags */ = 0,
                                      nixlGpuXferStatusH *xfer_status = nullptr)
{
    tl_group group = towline_nixl::group<level>();
    tl_request request =
        tl_view_add(group, towline_nixl::place(counter), value, towline_nixl::deadline());
    return towline_nixl::report(group, request, xfer_status);
}

template <nixl_gpu_level_t level = nixl_gpu_level_t::THREAD>
TL_DEVICE nixl_status_t nixlGpuGetXferStatus(nixlGpuXferStatusH &xfer_status)
{
    tl_device_status status = tl_request_status(towline_nixl::group<level>(), xfer_status.request);
    if (status == TL_DEVICE_PENDING)
        return NIXL_IN_PROG;
    return status == TL_DEVICE_OK ? NIXL_SUCCESS : NIXL_ERR_BACKEND;
}

TL_DEVICE void *nixlGetPtr(nixlMemViewH mvh, size_t index)
{
    return tl_view_pointer(towline_nixl::place({mvh, index, 0}), 0);
}
