/* Memory views. */
#include "agent.h"

struct view {
    const void *handle;
    tl_view *view;
    UT_hash_handle hh;
};

/* Leaves `layout` NULL for a hole. */
static nx_status prepare_row(nx_agent *agent, const nx_descs *descs, size_t row, bool is_remote,
                             tl_layout **layout)
{
    char *name = NULL;
    if (is_remote)
        TRY(text_copy(text_at(descs, row), &name));
    nx_descs one = {NX_VRAM, desc_at(descs, row), 1, descs->step};
    nx_list list = {0};
    nx_status status = name && !strcmp(name, NX_NULL_AGENT)
                           ? NX_SUCCESS
                           : nx_list_prepare(agent, name ?: "", &one, (nx_backends){0}, &list);
    *layout = list.layout;
    free(name);
    return status;
}

static nx_status make_view(nx_agent *agent, const nx_descs *descs, bool is_remote, int gpu,
                           tl_layout **layouts, tl_view **view)
{
    bool has_blocks = false;
    for (size_t row = 0; row < descs->count; row++) {
        TRY(prepare_row(agent, descs, row, is_remote, &layouts[row]));
        has_blocks |= layouts[row] != NULL;
    }
    if (!has_blocks)
        return REFUSE(NX_ERR_NOT_FOUND, "the list has no descriptor of any agent");
    if (gpu < 0)
        gpu = regions_gpu(agent->engine, is_remote ? NULL : &desc_at(descs, 0)->address);
    return outcome(tl_view_create(agent->engine, MAX(gpu, 0), layouts, descs->count, view));
}

static nx_status keep(nx_agent *agent, tl_view *view, const void **result)
{
    tl_view_info info;
    TRY(outcome(tl_view_describe(view, &info, sizeof info)));
    pthread_mutex_lock(&agent->lock);
    struct view *entry = HASH_ADD_NEW(agent->views, handle, info.handle);
    if (entry)
        entry->view = view;
    pthread_mutex_unlock(&agent->lock);
    if (info.proxied)
        log_line(TL_LOG_INFO, "%s", info.explanation);
    *result = info.handle;
    return entry ? NX_SUCCESS : OUT_OF_MEMORY();
}

nx_status nx_view_create(nx_agent *agent, const nx_descs *descs, bool is_remote, int gpu,
                         const void **handle)
{
    TRY(memory_check(descs->memory));
    if (descs->memory != NX_VRAM)
        return REFUSE(NX_ERR_NOT_SUPPORTED, "a memory view is of VRAM");
    tl_layout **layouts = (tl_layout **)calloc(descs->count + 1, sizeof(tl_layout *));
    if (!layouts)
        return OUT_OF_MEMORY();
    tl_view *view = NULL;
    nx_status status =
        make_view(agent, descs, is_remote, gpu, layouts, &view) ?: keep(agent, view, handle);
    if (status)
        tl_view_release(view);
    for (size_t row = 0; row < descs->count; row++)
        tl_layout_release(layouts[row]);
    free((void *)layouts);
    return status;
}

static void free_view(struct view *entry)
{
    tl_view_release(entry->view);
    free(entry);
}

void nx_view_release(nx_agent *agent, const void *handle)
{
    struct view *entry;
    if (agent_check(agent))
        return;
    pthread_mutex_lock(&agent->lock);
    HASH_FIND_PTR(agent->views, &handle, entry);
    if (entry)
        HASH_DEL(agent->views, entry);
    pthread_mutex_unlock(&agent->lock);
    if (entry)
        free_view(entry);
    else
        log_line(TL_LOG_WARN, "%p is not a memory view of this agent", handle);
}

void views_free(nx_agent *agent)
{
    HASH_DESTROY_ALL(hh, agent->views, free_view);
}
