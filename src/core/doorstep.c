#include "core/doorstep.h"

#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/vector.h"

#include <errno.h>
#include <sys/epoll.h>

#define PURPOSE "towline transfers 1"

tl_status doorstep_open(struct doorstep *doorstep, tl_agent *agent, bool dialled)
{
    const struct secret *secret = &agent->options.secret;
    tl_status status = TL_OK;
    if (agent->options.encrypt && !(doorstep->transport->flags & TL_TRANSPORT_IN_MEMORY))
        status = plugin_result(
            &secret->tls->plugin,
            secret->tls->open(secret->key, PURPOSE, doorstep->watch.fd, dialled, &doorstep->tls));
    return status ? status
                  : watch_start(agent->progress.engines, &doorstep->watch, EPOLLIN | EPOLLOUT);
}

static tl_status exchange_encrypted(struct doorstep *doorstep, const tl_tls *tls, tl_vector *bytes,
                                    bool sends)
{
    short awaited;
    tl_status status = doorstep->is_secured ? TL_OK : tls->handshake(doorstep->tls, &awaited);
    doorstep->is_secured = !status;
    if (!status)
        status = (sends ? tls->send : tls->receive)(doorstep->tls, bytes, &awaited);
    if (status >= 0)
        return status;
    if (status == TL_ERR_DENIED)
        return FAIL(status, "%s", tls->plugin.last_error());
    return FAIL(TL_ERR_UNREACHABLE, "TLS: %s", tls->plugin.last_error());
}

tl_status doorstep_send(struct doorstep *doorstep, tl_agent *agent, const void *bytes, size_t size)
{
    struct iovec part;
    tl_vector all = vector_of(&part, bytes, size);
    /* TLS would only say that the connection is closed. */
    bool probes = doorstep->tls && !doorstep->is_connected;
    if (!doorstep->tls || probes) {
        ssize_t sent =
            send(doorstep->watch.fd, bytes, probes ? 0 : size, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0 && errno == EAGAIN)
            return TL_PENDING;
        if (sent != (probes ? 0 : (ssize_t)size))
            return FAIL(TL_ERR_UNREACHABLE, "%m");
    }
    doorstep->is_connected = true;
    return doorstep->tls ? exchange_encrypted(doorstep, agent->options.secret.tls, &all, true)
                         : TL_OK;
}

tl_status doorstep_receive(struct doorstep *doorstep, tl_agent *agent, size_t size)
{
    while (doorstep->received < size) {
        struct iovec part;
        tl_vector rest =
            vector_of(&part, doorstep->bytes + doorstep->received, size - doorstep->received);
        if (doorstep->tls) {
            tl_status status =
                exchange_encrypted(doorstep, agent->options.secret.tls, &rest, false);
            doorstep->received = size - rest.bytes;
            return status;
        }
        ssize_t got = recv(doorstep->watch.fd, part.iov_base, part.iov_len, MSG_DONTWAIT);
        if (got < 0)
            return errno == EAGAIN ? TL_PENDING : FAIL(TL_ERR_UNREACHABLE, "%m");
        if (got == 0)
            return FAIL(TL_ERR_UNREACHABLE, "it hung up without an answer");
        doorstep->received += (size_t)got;
    }
    return TL_OK;
}

struct lane_link doorstep_link(struct doorstep *doorstep, unsigned number)
{
    watch_stop(&doorstep->watch);
    return (struct lane_link){doorstep->transport, doorstep->watch.fd, doorstep->tls, number};
}

void doorstep_disown(struct doorstep *doorstep)
{
    doorstep->watch.fd = -1;
    doorstep->tls = NULL;
}

void doorstep_close(struct doorstep *doorstep, tl_agent *agent)
{
    watch_stop(&doorstep->watch);
    if (doorstep->tls)
        agent->options.secret.tls->close(doorstep->tls);
    doorstep->tls = NULL;
    fd_close(&doorstep->watch.fd);
}
