#include "discovery/listener/visit.h"

#include "agent/service.h"
#include "discovery/listener/door.h"
#include "platform/fd.h"
#include "platform/vector.h"

#include <poll.h>

#define MAX_CONTENT_HELD GIB /* past it, callers are hung up on, and try again */

static void expect_request(struct visit *visit)
{
    visit->stage = VISIT_ENVELOPE;
    visit->rest = vector_of(visit->parts, visit->envelope, ENVELOPE_SIZE);
}

struct visit *visit_begin(struct host *host, int socket, bool is_trusted)
{
    struct visit *visit = malloc(sizeof *visit);
    if (!visit) {
        fd_close(&socket);
        return NULL;
    }
    int64_t allowed = MIN(INTRODUCTION_TIME, agent_context(host->agent)->options.stall_timeout);
    *visit = (struct visit){.host = host,
                            .channel = {.fd = socket, .awaited = POLLIN},
                            .deadline = clock_now() + allowed,
                            .caller = "this host"};
    union ip_address address;
    socklen_t size = sizeof address;
    if (is_trusted)
        expect_request(visit);
    else if (getpeername(socket, &address.any, &size) == 0)
        address_format(&address, size, visit->caller);
    return visit;
}

static void drop_content(struct visit *visit)
{
    visit->host->content_bytes -= visit->content_size;
    free(visit->content);
    visit->content = NULL;
    visit->content_size = 0;
}

/* Takes `content`, which may be NULL for lack of memory. */
static tl_status hold_content(struct visit *visit, void *content, size_t size)
{
    drop_content(visit);
    visit->content = content;
    visit->content_size = size;
    visit->host->content_bytes += size;
    if (!content || visit->host->content_bytes > MAX_CONTENT_HELD)
        return FAIL(TL_ERR_LIMIT, "there is no room for %zu more bytes of metadata", size);
    return TL_OK;
}

static tl_status expect_content(struct visit *visit)
{
    tl_status status = envelope_decode(visit->envelope, &visit->request);
    if (!status)
        status = hold_content(visit, malloc((size_t)visit->request.size + 1), visit->request.size);
    visit->stage = VISIT_CONTENT;
    visit->rest = vector_of(visit->parts, visit->content, visit->content_size);
    return status;
}

static void *load(void *argument)
{
    struct visit *visit = argument;
    visit->outcome = agent_add_peer(visit->host->agent, visit->content, visit->content_size, NULL);
    visit->failure = visit->outcome ? strdup(tl_last_error()) : NULL;
    visit->is_loaded = true;
    flag_set(visit->host->loaded_flag, true);
    return NULL;
}

static tl_status finish_loading(struct visit *visit)
{
    pthread_join(visit->loader, NULL);
    visit->stage = VISIT_REPLY;
    error_set("%s", visit->failure ? visit->failure : tl_status_name(visit->outcome));
    free(visit->failure);
    return visit->outcome;
}

/* TL_PENDING once a loader has started. */
static tl_status serve(struct visit *visit, void **reply, size_t *reply_size)
{
    tl_agent *agent = visit->host->agent;
    if (visit->stage == VISIT_LOADING)
        return finish_loading(visit);
    if (!visit->channel.link && door_check_dialled(&visit->host->ports, &visit->request.dialled))
        return TL_ERR_DENIED;
    switch (visit->request.code) {
    case REQUEST_FETCH:
        return tl_metadata_export(agent, reply, reply_size);
    case REQUEST_ANNOUNCE:
        if (system_start_thread(&visit->loader, &agent_context(agent)->progress.cores, load, visit))
            return agent_add_peer(agent, visit->content, visit->content_size, NULL);
        visit->stage = VISIT_LOADING;
        return TL_PENDING;
    case REQUEST_WITHDRAW:
        return agent_withdraw_peer(agent, visit->content, visit->content_size);
    default:
        return FAIL(TL_ERR_PROTOCOL, "there is no request %u", visit->request.code);
    }
}

static tl_status prepare_reply(struct visit *visit)
{
    void *reply = NULL;
    size_t size = 0;
    tl_status outcome = serve(visit, &reply, &size);
    /* To the caller, an agent that closes is one that has gone. */
    if (outcome == TL_ERR_CLOSED || outcome == TL_PENDING)
        return outcome;
    if (!reply) {
        const char *message = outcome ? tl_last_error() : "";
        size = strlen(message);
        reply = strdup(message);
    }
    envelope_encode(visit->envelope, &(struct envelope){(uint16_t)-outcome, (uint32_t)size});
    visit->stage = VISIT_REPLY;
    visit->parts[0] = (struct iovec){visit->envelope, ENVELOPE_SIZE};
    visit->parts[1] = (struct iovec){reply, size};
    visit->rest = (tl_vector){visit->parts, size ? 2 : 1, ENVELOPE_SIZE + size};
    return hold_content(visit, reply, size);
}

bool visit_advance(struct visit *visit)
{
    tl_agent *agent = visit->host->agent;
    tl_status status = visit->stage == VISIT_LOADING ? prepare_reply(visit) : TL_OK;
    if (visit->stage == VISIT_STRANGER &&
        !(status = channel_secure(&visit->channel, &agent_context(agent)->options.secret, false)))
        expect_request(visit);
    if (!status && visit->stage == VISIT_ENVELOPE &&
        !(status = channel_receive(&visit->channel, &visit->rest)))
        status = expect_content(visit);
    if (!status && visit->stage == VISIT_CONTENT &&
        !(status = channel_receive(&visit->channel, &visit->rest)))
        status = prepare_reply(visit);
    if (!status)
        status = channel_send(&visit->channel, &visit->rest);
    if (status < 0)
        log_write(&agent_context(agent)->log, LOG_INFO, "hung up on a caller from %s: %s",
                  visit->caller, tl_last_error());
    /* A stranger gains no time by trickling. */
    if (visit->stage == VISIT_LOADING)
        visit->deadline = NEVER;
    else if (visit->stage != VISIT_STRANGER)
        visit->deadline = clock_after(clock_now(), agent_context(agent)->options.stall_timeout);
    return status == TL_PENDING;
}

void visit_end(struct visit *visit)
{
    if (visit->stage == VISIT_LOADING)
        finish_loading(visit);
    drop_content(visit);
    channel_close(&visit->channel);
    free(visit);
}
