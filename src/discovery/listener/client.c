#include "discovery/listener/client.h"

#include "discovery/listener/peercred.h"
#include "platform/fd.h"
#include "platform/vector.h"

#include <poll.h>

#define MAX_CONTENT_HELD GIB /* past it, clients are disconnected, and retry */

static void expect_request(struct listener_client *client)
{
    client->stage = CLIENT_HEADER;
    client->remaining = vector_of(client->parts, client->header, MESSAGE_HEADER_SIZE);
}

struct listener_client *listener_client_open(struct listener_shared *shared, int socket,
                                             bool is_trusted)
{
    struct listener_client *client = malloc(sizeof *client);
    if (!client) {
        fd_close(&socket);
        return NULL;
    }
    int64_t allowed = MIN(HANDSHAKE_TIME, agent_context(shared->agent)->options.stall_timeout);
    *client = (struct listener_client){.shared = shared,
                                       .channel = {.fd = socket, .awaited = POLLIN},
                                       .deadline = clock_now() + allowed,
                                       .caller = "this host"};
    union ip_address address;
    socklen_t size = sizeof address;
    if (is_trusted)
        expect_request(client);
    else if (getpeername(socket, &address.any, &size) == 0)
        address_format(&address, size, client->caller);
    return client;
}

static void drop_content(struct listener_client *client)
{
    client->shared->content_bytes -= client->content_size;
    free(client->content);
    client->content = NULL;
    client->content_size = 0;
}

/* Takes `content`, which may be NULL for lack of memory. */
static tl_status hold_content(struct listener_client *client, void *content, size_t size)
{
    drop_content(client);
    client->content = content;
    client->content_size = size;
    client->shared->content_bytes += size;
    if (!content || client->shared->content_bytes > MAX_CONTENT_HELD)
        return FAIL(TL_ERR_LIMIT, "there is no room for %zu more bytes of metadata", size);
    return TL_OK;
}

static tl_status expect_content(struct listener_client *client)
{
    tl_status status = message_header_decode(client->header, &client->request);
    if (!status)
        status =
            hold_content(client, malloc((size_t)client->request.size + 1), client->request.size);
    client->stage = CLIENT_CONTENT;
    client->remaining = vector_of(client->parts, client->content, client->content_size);
    return status;
}

static void *load(void *argument)
{
    struct listener_client *client = argument;
    client->outcome =
        agent_add_peer(client->shared->agent, client->content, client->content_size, NULL);
    client->failure = client->outcome ? strdup(tl_last_error()) : NULL;
    client->is_loaded = true;
    flag_set(client->shared->loaded_flag, true);
    return NULL;
}

static tl_status finish_loading(struct listener_client *client)
{
    pthread_join(client->loader, NULL);
    client->stage = CLIENT_REPLY;
    error_set("%s", client->failure ? client->failure : tl_status_name(client->outcome));
    free(client->failure);
    return client->outcome;
}

/* TL_PENDING once a loader has started. */
static tl_status serve(struct listener_client *client, void **reply, size_t *reply_size)
{
    tl_agent *agent = client->shared->agent;
    if (client->stage == CLIENT_LOADING)
        return finish_loading(client);
    if (!client->channel.link &&
        dialled_address_check(&client->shared->ports, &client->request.dialled))
        return TL_ERR_DENIED;
    switch (client->request.code) {
    case REQUEST_FETCH:
        return tl_metadata_export(agent, reply, reply_size);
    case REQUEST_ANNOUNCE:
        if (system_start_thread(&client->loader, &agent_context(agent)->progress.cores, load,
                                client))
            return agent_add_peer(agent, client->content, client->content_size, NULL);
        client->stage = CLIENT_LOADING;
        return TL_PENDING;
    case REQUEST_WITHDRAW:
        return agent_withdraw_peer(agent, client->content, client->content_size);
    default:
        return FAIL(TL_ERR_PROTOCOL, "there is no request %u", client->request.code);
    }
}

static tl_status prepare_reply(struct listener_client *client)
{
    void *reply = NULL;
    size_t size = 0;
    tl_status outcome = serve(client, &reply, &size);
    /* A closing agent just disconnects the client. */
    if (outcome == TL_ERR_CLOSED || outcome == TL_PENDING)
        return outcome;
    if (!reply) {
        const char *message = outcome ? tl_last_error() : "";
        size = strlen(message);
        reply = strdup(message);
    }
    message_header_encode(client->header,
                          &(struct message_header){(uint16_t)-outcome, (uint32_t)size});
    client->stage = CLIENT_REPLY;
    client->parts[0] = (struct iovec){client->header, MESSAGE_HEADER_SIZE};
    client->parts[1] = (struct iovec){reply, size};
    client->remaining = (tl_vector){client->parts, size ? 2 : 1, MESSAGE_HEADER_SIZE + size};
    return hold_content(client, reply, size);
}

bool listener_client_advance(struct listener_client *client)
{
    tl_agent *agent = client->shared->agent;
    tl_status status = client->stage == CLIENT_LOADING ? prepare_reply(client) : TL_OK;
    if (client->stage == CLIENT_HANDSHAKE &&
        !(status = channel_secure(&client->channel, &agent_context(agent)->options.secret, false)))
        expect_request(client);
    if (!status && client->stage == CLIENT_HEADER &&
        !(status = channel_receive(&client->channel, &client->remaining)))
        status = expect_content(client);
    if (!status && client->stage == CLIENT_CONTENT &&
        !(status = channel_receive(&client->channel, &client->remaining)))
        status = prepare_reply(client);
    if (!status)
        status = channel_send(&client->channel, &client->remaining);
    if (status < 0)
        log_write(&agent_context(agent)->log, LOG_INFO, "hung up on a caller from %s: %s",
                  client->caller, tl_last_error());
    /* Progress in the handshake does not extend the deadline, so trickling bytes gains nothing. */
    if (client->stage == CLIENT_LOADING)
        client->deadline = NEVER;
    else if (client->stage != CLIENT_HANDSHAKE)
        client->deadline = clock_after(clock_now(), agent_context(agent)->options.stall_timeout);
    return status == TL_PENDING;
}

void listener_client_close(struct listener_client *client)
{
    if (client->stage == CLIENT_LOADING)
        finish_loading(client);
    drop_content(client);
    channel_close(&client->channel);
    free(client);
}
