/* Any value may be a secret or hold one, so only numbers and file names are quoted in errors. */
#include "settings.h"

#include "platform/text.h"
#include "platform/util.h"

#include <stdlib.h>
#include <string.h>

tl_status setting_from_environment(char **value, const char *variable)
{
    return text_default(value, secure_getenv(variable), variable);
}

void settings_free(char **values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        text_wipe(values[i]);
}

tl_status settings_parse_auto_switch(const char *text, void *field)
{
    bool is_on = false, is_auto = text_matches(text, "auto");
    if (!is_auto && text_to_switch(text, &is_on))
        return FAIL(TL_ERR_INVALID, "'%s' is not on, off or auto", text);
    *(enum auto_switch *)field = is_auto ? SWITCH_AUTO : is_on ? SWITCH_ON : SWITCH_OFF;
    return TL_OK;
}

static tl_status set_proxy(struct network *network, const char *given)
{
    if (!given || text_matches(given, "auto"))
        return TL_OK;
    bool is_on = false, is_switch = !text_to_switch(given, &is_on);
    if (is_on)
        return FAIL(TL_ERR_INVALID, "proxy must be off, auto or a URL");
    network->proxy = strdup(is_switch ? "" : given);
    return network->proxy ? TL_OK : FAIL_NO_MEMORY("an option");
}

tl_status settings_apply_shared(struct store *store, const struct shared_settings *settings)
{
    const struct service *service = store->service;
    store->connections = settings->connections;
    store->anonymous = settings->anonymous;
    TRY(set_proxy(&store->network, settings->proxy));
    if (text_to_bytes(settings->part_size, &store->part_size))
        return FAIL(TL_ERR_INVALID, "part_size: %s", tl_last_error());
    if (store->part_size < service->min_part_size || store->part_size > service->max_part_size)
        return FAIL(TL_ERR_INVALID, "part_size: '%s' is not from %zu MiB to %zu MiB",
                    settings->part_size, (size_t)(service->min_part_size / MIB),
                    (size_t)(service->max_part_size / MIB));
    tl_status status =
        settings->ca_bundle ? text_to_path(settings->ca_bundle, &store->network.ca_bundle) : TL_OK;
    return status ? FAIL(status, "ca_bundle: %s", tl_last_error()) : TL_OK;
}

void route_free(struct route *route)
{
    address_free(&route->address);
    free(route->region);
    free(route->signing_name);
}

tl_status store_go_unsigned(struct store *store)
{
    struct credential *nobody;
    TRY(credential_new(NULL, NULL, NULL, "", &nobody));
    store->anonymous = SWITCH_ON;
    return credentials_open(NULL, nobody, &store->network, &store->credentials);
}
