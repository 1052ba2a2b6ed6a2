/* Looking up files and objects. */
#include "front.h"

struct nixl_capi_query_resp_list_s {
    nx_item *items;
    size_t count;
};

nixl_capi_status_t nixl_capi_query_mem(nixl_capi_agent_t agent, nixl_capi_reg_dlist_t descs,
                                       nixl_capi_query_resp_list_t responses,
                                       nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && descs && responses && opt_args && opt_args->backends.count == 1);
    nx_descs rows = descs_of(&descs->list);
    nx_item *items = calloc(rows.count + 1, sizeof *items);
    if (!items)
        return out_of_memory();
    nx_status status = nx_query(core_of(agent), &rows, backends_of(opt_args).at[0], items);
    if (status != NX_SUCCESS) {
        free(items);
        return outcome(status);
    }
    free(responses->items);
    responses->items = items;
    responses->count = rows.count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_create_query_resp_list(nixl_capi_query_resp_list_t *list)
{
    REQUIRE(list);
    *list = calloc(1, sizeof **list);
    return *list ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_destroy_query_resp_list(nixl_capi_query_resp_list_t list)
{
    REQUIRE(list);
    free(list->items);
    free(list);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_query_resp_list_size(nixl_capi_query_resp_list_t list, size_t *size)
{
    REQUIRE(list && size);
    *size = list->count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_query_resp_list_has_value(nixl_capi_query_resp_list_t list,
                                                       size_t index, bool *has_value)
{
    REQUIRE(list && has_value && index < list->count);
    *has_value = list->items[index].exists;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_query_resp_list_get_params(nixl_capi_query_resp_list_t list,
                                                        size_t index, nixl_capi_params_t *params)
{
    REQUIRE(list && params && index < list->count && list->items[index].exists);
    const nx_item *item = &list->items[index];
    tl_option facts[sizeof item->facts / sizeof *item->facts];
    for (size_t i = 0; i < item->count; i++)
        facts[i] = (tl_option){item->facts[i].name, item->facts[i].value};
    *params = params_copy(facts, item->count);
    return *params ? NIXL_CAPI_SUCCESS : out_of_memory();
}
