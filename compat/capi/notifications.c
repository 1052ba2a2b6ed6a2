/* Notifications, and the map that holds them by sender. */
#include "front.h"

struct sender {
    char *name;
    struct array messages; /* of nx_text, oldest first */
};

struct nixl_capi_notif_map_s {
    struct array senders;
    bool lacks_memory; /* set during nixl_capi_get_notifs() */
};

static struct sender *find_sender(nixl_capi_notif_map_t map, const char *name)
{
    struct sender *senders = map->senders.at;
    for (size_t i = 0; i < map->senders.count; i++)
        if (strcmp(senders[i].name, name) == 0)
            return &senders[i];
    return NULL;
}

static struct sender *add_sender(nixl_capi_notif_map_t map, const char *name)
{
    char *copy = strdup(name);
    struct sender *sender = copy ? array_append(&map->senders, sizeof *sender) : NULL;
    if (sender)
        sender->name = copy;
    else
        free(copy);
    return sender;
}

static bool add_message(void *argument, const char *name, nx_text message)
{
    nixl_capi_notif_map_t map = argument;
    struct sender *sender = find_sender(map, name);
    if (!sender)
        sender = add_sender(map, name);
    nx_text *slot = sender ? array_append(&sender->messages, sizeof *slot) : NULL;
    if (slot && text_assign(slot, message.bytes, message.size))
        return true;
    if (slot)
        sender->messages.count--;
    map->lacks_memory = true;
    return false;
}

nixl_capi_status_t nixl_capi_gen_notif(nixl_capi_agent_t agent, const char *remote_agent,
                                       const void *data, size_t len, nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && remote_agent && (data || !len));
    return outcome(nx_notify(core_of(agent), remote_agent, (nx_text){data ? data : "", len}));
}

nixl_capi_status_t nixl_capi_get_notifs(nixl_capi_agent_t agent, nixl_capi_notif_map_t map,
                                        nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && map);
    map->lacks_memory = false;
    nx_status status = nx_notifications_take(core_of(agent), add_message, map);
    return map->lacks_memory ? out_of_memory() : outcome(status);
}

nixl_capi_status_t nixl_capi_create_notif_map(nixl_capi_notif_map_t *map)
{
    REQUIRE(map);
    *map = calloc(1, sizeof **map);
    return *map ? NIXL_CAPI_SUCCESS : out_of_memory();
}

nixl_capi_status_t nixl_capi_destroy_notif_map(nixl_capi_notif_map_t map)
{
    REQUIRE(map);
    nixl_capi_notif_map_clear(map);
    free(map->senders.at);
    free(map);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_notif_map_clear(nixl_capi_notif_map_t map)
{
    REQUIRE(map);
    struct sender *senders = map->senders.at;
    for (size_t i = 0; i < map->senders.count; i++) {
        nx_text *messages = senders[i].messages.at;
        for (size_t j = 0; j < senders[i].messages.count; j++)
            free((void *)messages[j].bytes);
        free(messages);
        free(senders[i].name);
    }
    map->senders.count = 0;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_notif_map_size(nixl_capi_notif_map_t map, size_t *size)
{
    REQUIRE(map && size);
    *size = map->senders.count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_notif_map_get_agent_at(nixl_capi_notif_map_t map, size_t index,
                                                    const char **agent_name)
{
    REQUIRE(map && agent_name && index < map->senders.count);
    *agent_name = ((const struct sender *)map->senders.at)[index].name;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_notif_map_get_notifs_size(nixl_capi_notif_map_t map,
                                                       const char *agent_name, size_t *size)
{
    REQUIRE(map && agent_name && size);
    const struct sender *sender = find_sender(map, agent_name);
    REQUIRE(sender);
    *size = sender->messages.count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_notif_map_get_notif(nixl_capi_notif_map_t map, const char *agent_name,
                                                 size_t index, const void **data, size_t *len)
{
    REQUIRE(map && agent_name && data && len);
    const struct sender *sender = find_sender(map, agent_name);
    REQUIRE(sender && index < sender->messages.count);
    nx_text message = ((const nx_text *)sender->messages.at)[index];
    *data = message.bytes;
    *len = message.size;
    return NIXL_CAPI_SUCCESS;
}
