/* In metadata, each endpoint is: audience u8, IP version u8, port u16, address of 4 or 16 bytes. */
#include "transport/tcp/endpoints.h"

#include "platform/bytes.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/util.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

#define ENDPOINT_SIZE 20
#define LEAST_ENDPOINT_SIZE 8
/* A port that the kernel picks for one address may be taken on the next, and two processes that
 * listen on a free port at the same moment may both be refused. */
#define PASSES 8

enum audience { FOR_THIS_NETWORK = 1, FOR_OTHERS = 2 };

static void keep_within_limit(struct address_list *list, tl_listener *listener)
{
    listener->left_out = list->count - MIN(list->count, TL_MAX_ROUTES);
    list->count -= listener->left_out;
}

void endpoints_close(tl_listener *listener)
{
    while (listener->socket_count)
        fd_close(&listener->sockets[--listener->socket_count]);
    *listener->description = '\0';
}

/* Sets a `port` of 0 to the one that was bound. TL_ERR_BUSY if another port may do. */
static tl_status listen_at(union ip_address address, uint16_t *port, tl_listener *listener)
{
    char text[ADDRESS_TEXT_SIZE];
    socklen_t size = address_size(&address);
    address_set_port(&address, *port);
    address_format(&address, size, text);
    int fd = address_listen(&address, size, SOCK_STREAM);
    if (fd < 0) {
        tl_status status = errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? TL_ERR_UNSUPPORTED
                           : errno == EADDRINUSE || errno == EACCES        ? TL_ERR_BUSY
                                                                           : TL_ERR_SYSTEM;
        return FAIL(status, "cannot listen on %s: %m", text);
    }
    listener->sockets[listener->socket_count++] = fd;
    if (getsockname(fd, &address.any, &size))
        return FAIL(TL_ERR_SYSTEM, "cannot learn the port that %s got: %m", text);
    *port = address_port(&address);
    text_append(listener->description, sizeof listener->description, "%s%s",
                listener->socket_count > 1 ? ", " : "", address_format(&address, size, text));
    return TL_OK;
}

static tl_status listen_at_each(struct address_list *local, uint16_t port, tl_listener *listener)
{
    for (size_t i = 0; i < local->count;) {
        tl_status status = listen_at(local->at[i], &port, listener);
        if (!status) {
            i++;
        } else if (status == TL_ERR_UNSUPPORTED && local->count > 1) {
            memmove(&local->at[i], &local->at[i + 1], (--local->count - i) * sizeof *local->at);
        } else {
            endpoints_close(listener);
            return status;
        }
    }
    for (size_t i = 0; i < local->count; i++)
        address_set_port(&local->at[i], port);
    return TL_OK;
}

tl_status endpoints_listen(struct address_list *local, struct port_range ports,
                           tl_listener *listener)
{
    local->count = MIN(local->count, TL_MAX_ROUTES);
    for (int pass = 0; pass < PASSES; pass++) {
        for (unsigned port = ports.first; port <= ports.last; port++) {
            tl_status status = listen_at_each(local, (uint16_t)port, listener);
            if (status != TL_ERR_BUSY)
                return status;
        }
        usleep((useconds_t)(clock_now() % 251)); /* falls out of step with the other process */
    }
    if (ports.first == ports.last)
        return FAIL(TL_ERR_SYSTEM, "%s; agents on one host can share a range, first-last",
                    tl_last_error());
    return FAIL(TL_ERR_SYSTEM, "no port from %u to %u is free, so widen the range; %s", ports.first,
                ports.last, tl_last_error());
}

static tl_status listen_everywhere(struct address_list *local, struct port_range ports,
                                   tl_listener *listener)
{
    union ip_address any = {.v6 = {.sin6_family = AF_INET6}};
    tl_status status = endpoints_listen(&(struct address_list){&any, 1}, ports, listener);
    if (status == TL_ERR_UNSUPPORTED) {
        any.any.sa_family = AF_INET;
        status = endpoints_listen(&(struct address_list){&any, 1}, ports, listener);
    }
    for (size_t i = 0; i < local->count; i++)
        address_set_port(&local->at[i], address_port(&any));
    return status;
}

static tl_status find_advertised(const char *list, struct address_list *advertised)
{
    char item[NI_MAXHOST];
    for (size_t checked = 0; text_next_item(&list, item, sizeof item);) {
        tl_status status = address_list_resolve(advertised, item, NULL);
        if (status)
            return FAIL(status, "advertise: %s", tl_last_error());
        for (; checked < advertised->count; checked++) {
            if (address_is_link_local(&advertised->at[checked]))
                return FAIL(TL_ERR_INVALID,
                            "advertise: '%s' is link-local, and its zone means nothing to a peer",
                            item);
        }
    }
    return TL_OK;
}

static void encode(tl_listener *listener, const union ip_address *address, unsigned audience)
{
    _Static_assert(TL_MAX_ROUTES * ENDPOINT_SIZE <= TL_MAX_ADDRESS, "every endpoint fits");
    uint8_t *next = listener->address + listener->address_size;
    bool is_v4 = address->any.sa_family == AF_INET;
    write_u8(&next, audience);
    write_u8(&next, is_v4 ? 4 : 6);
    write_u16(&next, address_port(address));
    if (is_v4)
        write_bytes(&next, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else
        write_bytes(&next, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    listener->address_size = (size_t)(next - listener->address);
}

static unsigned decode(struct reader *reader, union ip_address *address)
{
    unsigned audience = read_u8(reader);
    bool is_v4 = read_u8(reader) == 4;
    memset(address, 0, sizeof *address);
    address->any.sa_family = is_v4 ? AF_INET : AF_INET6;
    address_set_port(address, read_u16(reader));
    if (is_v4)
        read_bytes(reader, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else
        read_bytes(reader, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
    return reader->overrun ? 0 : audience;
}

tl_status tcp_listen(const tl_site *site, tl_listener *listener)
{
    struct address_list local = {0}, advertised = {0};
    struct port_range ports = {site->first_port, site->last_port};
    bool is_all = false;
    tl_status status = interfaces_list(site->interfaces, &local, &is_all)
                           ?: find_advertised(site->advertise, &advertised);
    struct address_list *published = advertised.count ? &advertised : &local;
    keep_within_limit(published, listener);
    if (!status)
        status = (is_all ? listen_everywhere : endpoints_listen)(&local, ports, listener);
    for (size_t i = 0; !status && i < published->count; i++) {
        union ip_address *address = &published->at[i];
        address_set_port(address, address_port(address) ?: address_port(local.at));
        encode(listener, address,
               advertised.count               ? FOR_THIS_NETWORK | FOR_OTHERS
               : address_is_loopback(address) ? FOR_THIS_NETWORK
                                              : FOR_OTHERS);
    }
    free(local.at);
    free(advertised.at);
    return status;
}

tl_status tcp_find_routes(const tl_site *site, const tl_remote *remote, tl_route **result,
                          size_t *count)
{
    /* Loopback comes first in the list, and a wrong guess there is refused at once. */
    unsigned wanted = remote->distance == TL_SAME_NETWORK       ? FOR_THIS_NETWORK
                      : remote->distance == TL_UNKNOWN_DISTANCE ? FOR_THIS_NETWORK | FOR_OTHERS
                                                                : FOR_OTHERS;
    size_t most = MIN(remote->address_size / LEAST_ENDPOINT_SIZE + 1, TL_MAX_ROUTES);
    tl_route *routes = *result = malloc(most * sizeof *routes);
    if (!routes)
        return FAIL_NO_MEMORY("a peer's addresses");
    struct reader reader = {.next = remote->address, .left = remote->address_size};
    for (*count = 0; reader.left && *count < most;) {
        union ip_address address;
        if (!(decode(&reader, &address) & wanted))
            continue;
        tl_route *route = &routes[(*count)++];
        *route = (tl_route){.address_size = address_size(&address), .socket_type = SOCK_STREAM};
        memcpy(&route->address, &address, route->address_size);
    }
    if (*count > 1 && remote->distance != TL_SAME_NETWORK)
        return routes_name_interfaces(site->interfaces, routes, *count);
    if (*count)
        return TL_OK;
    return FAIL(TL_ERR_UNREACHABLE, "%s",
                remote->distance == TL_SAME_NETWORK
                    ? "the peer is in this network namespace, whose loopback interface is down"
                    : "the peer listens on loopback only; set its TOWLINE_INTERFACES");
}
