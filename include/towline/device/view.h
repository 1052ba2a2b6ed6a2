/* Puts and atomic adds to the elements of a memory view, which may lie in many peers.
 *
 * A mapped element is written by the calling group. For any other, the group's leader hands a
 * command to a host thread, and a put's source must be memory that the view's agent has registered.
 * A call that is refused, or that finds no room for its command in time, has no effect.
 */
#ifndef TOWLINE_DEVICE_VIEW_H
#define TOWLINE_DEVICE_VIEW_H

#include "proxy.h"
#include "signals.h"

typedef struct tl_view_place {
    tl_device_view *view;
    tl_u64 element, offset;
} tl_view_place;

/* A plain value, which may be dropped, or kept for as long as its view. */
typedef struct tl_request {
    tl_device_status status;           /* as it was posted */
    const tl_proxy_progress *progress; /* null unless that is TL_DEVICE_PENDING */
    tl_u64 sequence;
} tl_request;

TL_DEVICE tl_view_place tl_view_at(tl_device_view *view, tl_u64 element, tl_u64 offset)
{
    tl_view_place place = {view, element, offset};
    return place;
}

/* Whether `size` bytes are there: TL_DEVICE_OK, TL_DEVICE_OUT_OF_RANGE or TL_DEVICE_HOLE. */
TL_DEVICE tl_device_status tl_view_check(tl_view_place place, tl_u64 size)
{
    if (place.element >= place.view->count)
        return TL_DEVICE_OUT_OF_RANGE;
    const tl_view_element *element = &place.view->elements[place.element];
    if (element->route == TL_ROUTE_HOLE)
        return TL_DEVICE_HOLE;
    if (size > element->size || place.offset > element->size - size)
        return TL_DEVICE_OUT_OF_RANGE;
    return TL_DEVICE_OK;
}

/* Null unless `size` bytes are there, and mapped. */
TL_DEVICE void *tl_view_pointer(tl_view_place place, tl_u64 size)
{
    if (tl_view_check(place, size) != TL_DEVICE_OK)
        return 0;
    const tl_view_element *element = &place.view->elements[place.element];
    return element->route == TL_ROUTE_MAPPED ? (void *)(element->address + place.offset) : 0;
}

/* Only the host knows where an element that is not mapped begins, so it checks those again. */
TL_DEVICE tl_device_status tl_view_check_counter(tl_view_place counter)
{
    tl_device_status status = tl_view_check(counter, sizeof(tl_u64));
    if (status != TL_DEVICE_OK)
        return status;
    tl_u64 address = counter.view->elements[counter.element].address + counter.offset;
    return address % sizeof(tl_u64) ? TL_DEVICE_MISALIGNED : TL_DEVICE_OK;
}

/* ---- Requests ---- */

TL_DEVICE tl_request tl_request_ended(tl_device_status status)
{
    tl_request request = {status, 0, 0};
    return request;
}

/* TL_DEVICE_PENDING until the request has ended. A put's source must not change until then. */
TL_DEVICE tl_device_status tl_request_status(tl_group group, tl_request request)
{
    tl_device_status status = request.status;
    if (!request.progress)
        return status;
    if (tl_group_is_leader(group))
        status = tl_proxy_outcome(request.progress, request.sequence);
    return tl_group_agree(group, status);
}

/* A request that outlasts the wait stays pending. */
TL_DEVICE tl_device_status tl_request_wait(tl_group group, tl_request request, tl_deadline deadline)
{
    if (!request.progress)
        return request.status;
    tl_device_status status =
        tl_signal_wait(group, &request.progress->ended, TL_CMP_GE, request.sequence, deadline);
    return status == TL_DEVICE_OK ? tl_request_status(group, request) : status;
}

TL_DEVICE tl_request tl_view_post(tl_group group, tl_u32 operation, tl_view_place to,
                                  const void *source, tl_u64 amount, tl_deadline deadline)
{
    tl_proxy_command command = {0,      operation, (tl_u32)to.element, to.offset, (tl_u64)source,
                                amount, {0}};
    long long posted = 0;
    tl_group_gather_stores(group);
    if (tl_group_is_leader(group))
        posted = tl_proxy_post(to.view, &command, deadline);
    posted = (long long)tl_group_broadcast(group, (tl_u64)posted);
    if (posted < 0)
        return tl_request_ended((tl_device_status)posted);
    tl_request request = {TL_DEVICE_PENDING, &to.view->progress[to.element], (tl_u64)posted};
    return request;
}

/* ---- Operations. The deadline bounds the wait for room in the ring. ---- */

/* The put includes the group's earlier writes. The peer learns of it from a later add. */
TL_DEVICE tl_request tl_view_put(tl_group group, tl_view_place to, const void *from, tl_u64 size,
                                 tl_deadline deadline)
{
    tl_device_status status = tl_view_check(to, size);
    if (status != TL_DEVICE_OK || size == 0)
        return tl_request_ended(status);
    void *mapped = tl_view_pointer(to, size);
    if (!mapped)
        return tl_view_post(group, TL_PROXY_PUT, to, from, size, deadline);
    tl_put(group, mapped, from, size);
    return tl_request_ended(TL_DEVICE_OK);
}

/* Adds to a 64-bit counter, after the group's earlier puts to mapped elements. If the counter is
 * not mapped, also after its other puts to that peer through this view, and never if one of them
 * fails. */
TL_DEVICE tl_request tl_view_add(tl_group group, tl_view_place counter, tl_u64 value,
                                 tl_deadline deadline)
{
    tl_device_status status = tl_view_check_counter(counter);
    if (status != TL_DEVICE_OK)
        return tl_request_ended(status);
    tl_u64 *mapped = (tl_u64 *)tl_view_pointer(counter, sizeof(tl_u64));
    if (!mapped)
        return tl_view_post(group, TL_PROXY_ADD, counter, 0, value, deadline);
    tl_signal(group, mapped, TL_SIGNAL_ADD, value);
    return tl_request_ended(TL_DEVICE_OK);
}

/* A put, then an add to a counter of the same peer, whatever their routes and views. If the
 * deadline ends it, the data may still arrive, but the add never does. */
TL_DEVICE tl_request tl_view_put_signal(tl_group group, tl_view_place to, const void *from,
                                        tl_u64 size, tl_view_place counter, tl_u64 value,
                                        tl_deadline deadline)
{
    tl_device_status status = tl_view_check_counter(counter);
    if (status != TL_DEVICE_OK)
        return tl_request_ended(status);
    tl_request put = tl_view_put(group, to, from, size, deadline);
    bool shares_ring = counter.view == to.view && !tl_view_pointer(counter, sizeof(tl_u64));
    status = shares_ring ? put.status : tl_request_wait(group, put, deadline);
    return status < 0 ? tl_request_ended(status) : tl_view_add(group, counter, value, deadline);
}

#endif
