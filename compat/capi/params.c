/* Maps of strings, which keep the order in which keys were added. */
#include "front.h"

struct nixl_capi_param_iter_s {
    nixl_capi_params_t copy; /* so that the original may change, or be destroyed */
    size_t next;
};

static bool set(nixl_capi_params_t params, const char *key, const char *value)
{
    tl_option entry = {strdup(key), strdup(value)};
    tl_option *options = params->options.at, *slot = NULL;
    if (entry.name && entry.value) {
        for (size_t i = 0; i < params->options.count && !slot; i++)
            if (strcmp(options[i].name, key) == 0)
                slot = &options[i];
        if (!slot)
            slot = array_append(&params->options, sizeof *slot);
    }
    tl_option unused = slot ? *slot : entry;
    free((void *)unused.name);
    free((void *)unused.value);
    if (slot)
        *slot = entry;
    return slot;
}

nixl_capi_params_t params_copy(const tl_option *options, size_t count)
{
    nixl_capi_params_t params = calloc(1, sizeof *params);
    for (size_t i = 0; params && i < count; i++) {
        if (!set(params, options[i].name, options[i].value)) {
            nixl_capi_destroy_params(params);
            return NULL;
        }
    }
    return params;
}

nixl_capi_status_t nixl_capi_create_params(nixl_capi_params_t *params)
{
    REQUIRE(params);
    *params = calloc(1, sizeof **params);
    return *params ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_destroy_params(nixl_capi_params_t params)
{
    REQUIRE(params);
    tl_option *options = params->options.at;
    for (size_t i = 0; i < params->options.count; i++) {
        free((void *)options[i].name);
        free((void *)options[i].value);
    }
    free(options);
    free(params);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_params_is_empty(nixl_capi_params_t params, bool *is_empty)
{
    REQUIRE(params && is_empty);
    *is_empty = params->options.count == 0;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_params_add(nixl_capi_params_t params, const char *key,
                                        const char *value)
{
    REQUIRE(params && key && value);
    return set(params, key, value) ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_params_create_iterator(nixl_capi_params_t params,
                                                    nixl_capi_param_iter_t *iter)
{
    REQUIRE(params && iter);
    nixl_capi_param_iter_t made = calloc(1, sizeof *made);
    if (!made || !(made->copy = params_copy(params->options.at, params->options.count))) {
        free(made);
        return out_of_memory();
    }
    *iter = made;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_params_destroy_iterator(nixl_capi_param_iter_t iter)
{
    REQUIRE(iter);
    nixl_capi_destroy_params(iter->copy);
    free(iter);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_params_iterator_next(nixl_capi_param_iter_t iter, const char **key,
                                                  const char **value, bool *has_next)
{
    REQUIRE(iter && key && value && has_next);
    const struct array *options = &iter->copy->options;
    if (iter->next < options->count) {
        const tl_option *entry = (const tl_option *)options->at + iter->next++;
        *key = entry->name;
        *value = entry->value;
    }
    *has_next = iter->next < options->count;
    return NIXL_CAPI_SUCCESS;
}
