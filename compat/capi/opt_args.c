/* The optional arguments that most calls take. */
#include "front.h"

nx_backends backends_of(nixl_capi_opt_args_t args)
{
    return args ? (nx_backends){args->backends.at, args->backends.count} : (nx_backends){0};
}

nx_place place_of(nixl_capi_opt_args_t args)
{
    return args ? (nx_place){.host = args->host, .port = args->port} : (nx_place){0};
}

static nixl_capi_status_t give_copy(nx_text text, void **data, size_t *len)
{
    nx_text copy = {0};
    if (text.size && !text_assign(&copy, text.bytes, text.size))
        return out_of_memory();
    *data = (void *)copy.bytes;
    *len = copy.size;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_create_opt_args(nixl_capi_opt_args_t *args)
{
    REQUIRE(args);
    *args = calloc(1, sizeof **args);
    return *args ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_destroy_opt_args(nixl_capi_opt_args_t args)
{
    REQUIRE(args);
    free(args->backends.at);
    free((void *)args->notification.bytes);
    free((void *)args->custom_param.bytes);
    free(args->host);
    free(args);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_add_backend(nixl_capi_opt_args_t args,
                                                  nixl_capi_backend_t backend)
{
    REQUIRE(args && backend);
    const nx_backend **slot = array_append(&args->backends, sizeof(const nx_backend *));
    if (!slot)
        return out_of_memory();
    *slot = backend->backend;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_set_has_notif(nixl_capi_opt_args_t args, bool has_notif)
{
    REQUIRE(args);
    args->has_notification = has_notif;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_get_has_notif(nixl_capi_opt_args_t args, bool *has_notif)
{
    REQUIRE(args && has_notif);
    *has_notif = args->has_notification;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_set_skip_desc_merge(nixl_capi_opt_args_t args,
                                                          bool skip_merge)
{
    REQUIRE(args);
    args->skips_merge = skip_merge;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_get_skip_desc_merge(nixl_capi_opt_args_t args,
                                                          bool *skip_merge)
{
    REQUIRE(args && skip_merge);
    *skip_merge = args->skips_merge;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_set_ip_addr(nixl_capi_opt_args_t args, const char *ip_addr)
{
    REQUIRE(args && ip_addr);
    char *host = strdup(ip_addr);
    if (!host)
        return out_of_memory();
    free(args->host);
    args->host = host;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_set_port(nixl_capi_opt_args_t args, uint16_t port)
{
    REQUIRE(args);
    args->port = port;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_opt_args_set_notif_msg(nixl_capi_opt_args_t args, const void *data,
                                                    size_t len)
{
    REQUIRE(args && (data || !len));
    return text_assign(&args->notification, data, len) ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_opt_args_get_notif_msg(nixl_capi_opt_args_t args, void **data,
                                                    size_t *len)
{
    REQUIRE(args && data && len);
    return give_copy(args->notification, data, len);
}

nixl_capi_status_t nixl_capi_opt_args_set_custom_param(nixl_capi_opt_args_t args, const void *data,
                                                       size_t len)
{
    REQUIRE(args && (data || !len));
    return text_assign(&args->custom_param, data, len) ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_opt_args_get_custom_param(nixl_capi_opt_args_t args, void **data,
                                                       size_t *len)
{
    REQUIRE(args && data && len);
    return give_copy(args->custom_param, data, len);
}
