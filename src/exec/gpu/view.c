/* Making and releasing views. A view is immutable, and the caller's thread does all the waiting. */
#include "exec/gpu/view.h"

#include <inttypes.h>
#include <stdio.h>

static struct view_peer *peer_for(tl_view *view, tl_peer *owner)
{
    struct view_peer *peer;
    LL_SEARCH_SCALAR(view->peers, peer, owner, owner);
    if (!peer && (peer = calloc(1, sizeof *peer))) {
        peer->owner = peer_hold(owner);
        LL_PREPEND(view->peers, peer);
    }
    return peer;
}

static tl_status add_element(tl_view *view, struct view_peer *peer, struct piece piece)
{
    uint64_t index = view->info.elements++;
    if (!piece.size)
        return TL_OK;
    const tl_peer *owner = peer->owner;
    const struct region *region = region_by_key(owner->regions, piece.key);
    if (!region)
        return FAIL(TL_ERR_STALE, "element %" PRIu64 " is no longer registered with '%s'", index,
                    owner->name);
    int gpu = TL_REGION_GPU(region->flags);
    if (gpu < 0)
        return FAIL(TL_ERR_INVALID, "element %" PRIu64 ", of '%s', is not GPU memory", index,
                    owner->name);
    if (!peer_is_self(owner) && (region->flags & TL_REGION_READ_ONLY))
        return FAIL(TL_ERR_DENIED,
                    "element %" PRIu64 " is in a region that '%s' has made read-only", index,
                    owner->name);
    peer->has_fabric |= (region->flags & TL_REGION_FABRIC) != 0;
    view->elements[index] =
        (struct view_element){peer, piece, piece.address - region->address, gpu};
    return TL_OK;
}

static tl_status add_layout(tl_view *view, const tl_layout *layout)
{
    if (layout_peer(layout)->context != view->context)
        return FAIL(TL_ERR_INVALID, "the blocks of '%s' were made by another agent",
                    layout->owner->name);
    if (layout->shape || layout_is_leased(layout))
        return FAIL(TL_ERR_INVALID,
                    "a view takes whole blocks of regions, not resharded or leased ones");
    struct view_peer *peer = peer_for(view, layout_peer(layout));
    tl_status status = peer ? peer_enter(layout_peer(layout)) : FAIL_NO_MEMORY("a view");
    if (status)
        return status;
    const struct run *run = layout->table.runs;
    for (uint64_t block = 0; block < layout->blocks && !status; block++)
        status = add_element(view, peer, layout_block(layout, block, &run));
    context_unlock(view->context);
    return status;
}

static tl_status connect_to(struct view_peer *peer)
{
    tl_peer *owner = peer->owner;
    if (peer_is_self(owner))
        return TL_OK;
    return peer_round_trip(owner, TL_FOREVER)
               ?: borrower_open_to(owner, peer->has_fabric, owner->context->options.stall_timeout,
                                   &peer->borrower);
}

/* REFUSAL_UNMAPPED, with the reason as the last error, leaves it to the proxy. Unless `may_ask`, it
 * neither waits nor changes any mapping. */
static enum refusal locate(const tl_view *view, const struct view_element *element, bool may_ask,
                           uint64_t *address)
{
    struct borrower *borrower = element->peer->borrower;
    *address = element->piece.address;
    if (peer_is_self(element->peer->owner))
        return element->gpu == view->info.gpu
                   ? REFUSAL_NONE
                   : FAIL(REFUSAL_UNMAPPED, "it is on another GPU of this agent");
    if (!borrower)
        return FAIL(REFUSAL_UNMAPPED,
                    "the link to it is not shared memory, and it has no fabric handles");
    struct pieces region;
    region.at[0] = element->piece;
    region.count = 1;
    if (!may_ask && !borrower_has_all(borrower, &region, view->info.gpu))
        return REFUSAL_RECALLED;
    struct window window;
    enum refusal refusal = borrower_map(borrower, &region, view->info.gpu, &window);
    if (refusal)
        return refusal;
    *address += window.shift;
    return window_covers(&window, element->piece.address, element->piece.size) ? REFUSAL_NONE
                                                                               : REFUSAL_BOUNDS;
}

static tl_status route(tl_view *view, uint64_t index, bool may_ask, tl_view_element *routed)
{
    const struct view_element *element = &view->elements[index];
    if (!element->peer)
        return TL_OK;
    const char *owner = element->peer->owner->name;
    uint64_t address;
    enum refusal refusal = locate(view, element, may_ask, &address);
    if (refusal && refusal != REFUSAL_UNMAPPED)
        return FAIL(TL_ERR_STALE,
                    "cannot map element %" PRIu64
                    ": '%s' has deregistered or unmapped it, or stopped answering",
                    index, owner);
    /* The agent's own elements may be sources, which have to keep their addresses. */
    element->peer->is_proxied |= refusal && !peer_is_self(element->peer->owner);
    bool is_proxied = refusal || element->peer->is_proxied;
    *routed = (tl_view_element){is_proxied ? 0 : address, element->piece.size,
                                is_proxied ? TL_ROUTE_PROXY : TL_ROUTE_MAPPED};
    view->info.proxied += is_proxied && !may_ask;
    if (refusal && !*view->info.explanation)
        snprintf(view->info.explanation, sizeof view->info.explanation,
                 "element %" PRIu64 ", of '%s', goes through the host: %.600s", index, owner,
                 tl_last_error());
    return TL_OK;
}

/* `shared` has room for its elements behind it. */
static tl_status publish(tl_view *view, tl_device_view *shared)
{
    uint64_t count = view->info.elements;
    tl_status status = TL_OK;
    for (struct view_peer *peer = view->peers; peer && !status; peer = peer->next)
        status = connect_to(peer);
    /* Twice, because asking for one region may bring the recall of another. */
    for (uint64_t i = 0; i < 2 * count && !status; i++)
        status = route(view, i % count, i < count, (tl_view_element *)(shared + 1) + i % count);
    for (struct view_peer *peer = view->peers; peer; peer = peer->next) {
        if (peer->borrower)
            borrower_hang_up(peer->borrower);
    }
    if (!status && view->info.proxied)
        status = proxy_start(view, shared);
    size_t size = sizeof *shared + count * sizeof(tl_view_element);
    uint64_t address;
    if (status || (status = device_alloc(view->info.gpu, size, &address)))
        return status;
    view->info.handle = (const void *)(uintptr_t)address;
    shared->count = count;
    shared->elements = (const tl_view_element *)(uintptr_t)(address + sizeof *shared);
    return device_upload(view->info.gpu, address, shared, size);
}

static tl_status build(tl_view *view, tl_layout *const *layouts, size_t count)
{
    uint64_t elements = 0;
    for (size_t i = 0; i < count && elements <= TL_MAX_VIEW_ELEMENTS; i++)
        elements += layouts[i] ? layouts[i]->blocks : 1;
    if (elements > TL_MAX_VIEW_ELEMENTS)
        return FAIL(TL_ERR_LIMIT, "a view has at most %d elements", TL_MAX_VIEW_ELEMENTS);
    view->elements = calloc(elements + 1, sizeof *view->elements);
    tl_device_view *shared = calloc(1, sizeof *shared + elements * sizeof(tl_view_element));
    tl_status status =
        view->elements && shared ? device_prepare(view->info.gpu) : FAIL_NO_MEMORY("a view");
    for (size_t i = 0; i < count && !status; i++) {
        if (layouts[i])
            status = add_layout(view, layouts[i]);
        else
            view->info.elements++;
    }
    if (!status)
        status = publish(view, shared);
    free(shared);
    return status;
}

static void destroy(tl_view *view)
{
    if (view->proxy)
        proxy_stop(view->proxy);
    if (view->info.handle)
        device_free(view->info.gpu, (uintptr_t)view->info.handle);
    struct view_peer *peer, *next;
    LL_FOREACH_SAFE(view->peers, peer, next)
    {
        borrower_close(peer->borrower);
        tl_peer_release(peer->owner);
        free(peer);
    }
    context_drop(view->context);
    free(view->elements);
    free(view);
}

tl_status view_create(struct gpus *gpus, int gpu, tl_layout *const *layouts, size_t count,
                      tl_view **result)
{
    struct context *context = gpus->context;
    if (!context_is_ours(context))
        return context_closed_error(context);
    tl_view *view = calloc(1, sizeof *view);
    if (!view)
        return FAIL_NO_MEMORY("a view");
    context_hold(context);
    view->context = context;
    view->gpus = gpus;
    view->info.gpu = gpu;
    tl_status status = build(view, layouts, count);
    if (status)
        destroy(view);
    else
        *result = view;
    return status;
}

tl_status tl_view_describe(const tl_view *view, tl_view_info *info, size_t info_size)
{
    REQUIRE(view && info);
    copy_out(info, info_size, &view->info, sizeof view->info);
    return TL_OK;
}

void tl_view_release(tl_view *view)
{
    if (view && context_is_ours(view->context))
        destroy(view);
}
