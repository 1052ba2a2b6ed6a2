#include "discovery/listener/channel.h"

#include "platform/error.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/vector.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#define PURPOSE "towline metadata 1"

tl_status channel_secure(struct channel *channel, const struct secret *secret, bool dialled)
{
    const tl_tls *tls = channel->tls = secret->tls;
    tl_status status = TL_OK;
    if (!channel->link) {
        /* Small records follow one another, and must not wait for a delayed ACK. */
        setsockopt(channel->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        status = tls->open(secret->key, PURPOSE, channel->fd, dialled, &channel->link);
    }
    return plugin_result(&tls->plugin, status ?: tls->handshake(channel->link, &channel->awaited));
}

static tl_status move_plainly(struct channel *channel, tl_vector *vector, short direction)
{
    while (vector->bytes) {
        struct msghdr message = {.msg_iov = vector->next, .msg_iovlen = vector->count};
        ssize_t moved = direction == POLLOUT
                            ? sendmsg(channel->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recvmsg(channel->fd, &message, MSG_DONTWAIT);
        if (moved < 0 && errno == EAGAIN) {
            channel->awaited = direction;
            return TL_PENDING;
        }
        if (moved <= 0)
            return FAIL(TL_ERR_DISCONNECTED, "the connection was closed");
        vector_consume(vector, (size_t)moved);
    }
    return TL_OK;
}

tl_status channel_send(struct channel *channel, tl_vector *from)
{
    if (!channel->link)
        return move_plainly(channel, from, POLLOUT);
    const tl_tls *tls = channel->tls;
    return plugin_result(&tls->plugin, tls->send(channel->link, from, &channel->awaited));
}

tl_status channel_receive(struct channel *channel, tl_vector *into)
{
    if (!channel->link)
        return move_plainly(channel, into, POLLIN);
    const tl_tls *tls = channel->tls;
    return plugin_result(&tls->plugin, tls->receive(channel->link, into, &channel->awaited));
}

void channel_close(struct channel *channel)
{
    if (channel->link)
        channel->tls->close(channel->link);
    channel->link = NULL;
    fd_close(&channel->fd);
}
