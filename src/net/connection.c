#include "net/connection.h"

#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/pages.h"
#include "platform/vector.h"

#include <errno.h>

/* Each has two mappings, and the kernel allows a process 65,530 by default. */
#define MOST_BUDGETED 8192

static atomic_long connection_count;
static atomic_uint counted_generation; /* a forked child starts with none */

long connections_count(void)
{
    return connection_count;
}

long connections_budget(void)
{
    return (long)MIN(fd_limit() / 2, MOST_BUDGETED);
}

static void destroy(struct cleanup *cleanup)
{
    struct connection *connection = CONTAINER_OF(cleanup, struct connection, cleanup);
    if (connection->last_frame)
        connection->transport->send(connection->stream, connection->last_frame);
    if (connection->stream) {
        connection->transport->flush(connection->stream);
        connection->transport->close(connection->stream);
    }
    if (connection->tls && !connection->stream_has_tls)
        connection->net->context->options.secret.tls->close(connection->tls);
    fd_close(&connection->socket);
    if (connection->pages)
        pages_free(connection->pages, connection->pages_size);
    free(connection);
}

struct connection *connection_new(struct net *net, const tl_transport *transport, int socket,
                                  bool dialled)
{
    struct connection *connection = malloc(sizeof *connection);
    if (!connection) {
        fd_close(&socket);
        return NULL;
    }
    *connection = (struct connection){{.run = destroy}, net, transport, socket, dialled};
    if (atomic_exchange(&counted_generation, net->context->fork_generation) !=
        net->context->fork_generation)
        connection_count = 0;
    connection_count++;
    return connection;
}

void connection_close(struct connection *connection)
{
    if (!connection)
        return;
    if (connection->stream && connection->transport->recall)
        connection->transport->recall(connection->stream, TL_EVERY_LOAN);
    if (connection->stream && connection->transport->conceal)
        connection->transport->conceal(connection->stream, TL_EVERY_LOAN);
    connection_count--;
    progress_defer(&connection->net->context->progress, &connection->cleanup);
}

static bool is_encrypted(const struct connection *connection)
{
    return connection->net->context->options.encrypt && connection->transport->encrypt;
}

static tl_status exchange_encrypted(struct connection *connection, tl_vector *bytes, bool sends)
{
    const struct secret *secret = &connection->net->context->options.secret;
    const tl_tls *tls = secret->tls;
    tl_status status = connection->tls
                           ? TL_OK
                           : tls->open(secret->key, TRANSFERS_PURPOSE, connection->socket,
                                       connection->dialled, &connection->tls);
    if (status)
        return plugin_result(&tls->plugin, status);
    short awaited;
    status = connection->is_secured ? TL_OK : tls->handshake(connection->tls, &awaited);
    connection->is_secured = !status;
    if (!status)
        status = (sends ? tls->send : tls->receive)(connection->tls, bytes, &awaited);
    if (status >= 0)
        return status;
    if (status == TL_ERR_DENIED)
        return FAIL(status, "%s", tls->plugin.last_error());
    return FAIL(TL_ERR_UNREACHABLE, "TLS: %s", tls->plugin.last_error());
}

tl_status connection_check(const struct connection *connection)
{
    if (send(connection->socket, "", 0, MSG_DONTWAIT | MSG_NOSIGNAL) == 0)
        return TL_OK;
    return errno == EAGAIN ? TL_PENDING : FAIL(TL_ERR_UNREACHABLE, "%m");
}

tl_status connection_send(struct connection *connection, const void *bytes, size_t size)
{
    if (is_encrypted(connection)) {
        struct iovec part;
        tl_vector all = vector_of(&part, bytes, size);
        return exchange_encrypted(connection, &all, true);
    }
    ssize_t sent = send(connection->socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno == EAGAIN)
        return TL_PENDING;
    return sent == (ssize_t)size ? TL_OK : FAIL(TL_ERR_UNREACHABLE, "%m");
}

tl_status connection_receive(struct connection *connection, size_t size)
{
    while (connection->received < size) {
        struct iovec part;
        tl_vector rest = vector_of(&part, connection->handshake + connection->received,
                                   size - connection->received);
        if (is_encrypted(connection)) {
            tl_status status = exchange_encrypted(connection, &rest, false);
            connection->received = size - rest.bytes;
            return status;
        }
        ssize_t got = recv(connection->socket, part.iov_base, part.iov_len, MSG_DONTWAIT);
        if (got < 0)
            return errno == EAGAIN ? TL_PENDING : FAIL(TL_ERR_UNREACHABLE, "%m");
        if (got == 0)
            return FAIL(TL_ERR_UNREACHABLE, "it hung up without an answer");
        connection->received += (size_t)got;
    }
    return TL_OK;
}

tl_status connection_prepare(struct connection *connection, unsigned lane, size_t pages_size)
{
    struct context *context = connection->net->context;
    const tl_transport *transport = connection->transport;
    connection->lane = lane;
    connection->pages_size = pages_size;
    context_unlock(context);
    connection->pages = pages_allocate(pages_size);
    tl_status status = connection->pages ? transport->open(connection->socket, connection->dialled,
                                                           &connection->stream)
                                         : FAIL_NO_MEMORY("a connection");
    int cause = errno;
    context_lock(context);
    /* Lane 0 shares the first loop with the first stream, and each further stream has its own. */
    bool is_apart = lane && transport->needs_control_stream;
    if (!status)
        connection->loop = progress_loop(&context->progress, lane - is_apart);
    errno = cause;
    return status;
}
