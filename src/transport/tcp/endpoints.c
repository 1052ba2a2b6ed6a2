/* In metadata, each endpoint is: audience u8, IP version u8, port u16, address of 4 or 16 bytes. */
#include "transport/tcp/endpoints.h"

#include "platform/bytes.h"
#include "platform/error.h"
#include "platform/text.h"

#include <errno.h>
#include <net/if.h>
#include <netdb.h>
#include <strings.h>

#define ENDPOINT_SIZE 20

enum audience { FOR_THIS_NETWORK = 1, FOR_OTHERS = 2 };

void endpoints_add(struct endpoints *list, const union ip_address *address)
{
    for (size_t i = 0; i < list->count; i++) {
        if (memcmp(&list->addresses[i], address, address_size(address)) == 0)
            return;
    }
    if (list->count < TL_MAX_ROUTES)
        list->addresses[list->count++] = *address;
}

/* Link-local addresses are left out: their zone means nothing on another host. */
static bool usable_address(const struct ifaddrs *entry, union ip_address *address)
{
    int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (!(entry->ifa_flags & IFF_UP) || (family != AF_INET && family != AF_INET6))
        return false;
    memset(address, 0, sizeof *address);
    memcpy(address, entry->ifa_addr, family == AF_INET ? sizeof address->v4 : sizeof address->v6);
    return !address_is_link_local(address);
}

/* `wanted` is an interface's name, one of its addresses, or "all". Returns how many matched. */
static size_t add_matching(struct endpoints *list, const struct ifaddrs *all, const char *wanted)
{
    size_t matches = 0;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        union ip_address address;
        if (usable_address(entry, &address) && interface_matches(entry, wanted)) {
            endpoints_add(list, &address);
            matches++;
        }
    }
    return matches;
}

static tl_status no_such_interface(const struct ifaddrs *all, const char *wanted)
{
    char known[TL_MAX_MESSAGE / 2] = "";
    const char *previous = "";
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        union ip_address address;
        if (!usable_address(entry, &address) || !strcmp(entry->ifa_name, previous))
            continue;
        previous = entry->ifa_name;
        if (!strstr(known, previous))
            text_append(known, sizeof known, "%s%s", *known ? ", " : "", previous);
    }
    return FAIL(TL_ERR_INVALID, "interfaces: '%s' is not up with an address here; there is %s",
                wanted, *known ? known : "none");
}

/* The chosen interfaces' addresses, and the loopback ones. */
static tl_status find_local(const char *interfaces, struct endpoints *local, bool *everywhere)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return FAIL(TL_ERR_UNSUPPORTED, "cannot list the network interfaces: %m");
    add_matching(local, all, "127.0.0.1");
    add_matching(local, all, "::1");
    tl_status status = TL_OK;
    char item[ADDRESS_TEXT_SIZE];
    *everywhere = !text_next_item(&(const char *){interfaces}, item, sizeof item);
    while (!status && text_next_item(&interfaces, item, sizeof item)) {
        if (!strcasecmp(item, "all"))
            *everywhere = true;
        else if (!add_matching(local, all, item))
            status = no_such_interface(all, item);
    }
    if (*everywhere)
        add_matching(local, all, "all");
    freeifaddrs(all);
    if (!status && !local->count)
        status = FAIL(TL_ERR_UNSUPPORTED, "no network interface is up");
    return status;
}

/* Sets the address's port to the one that was bound. */
static tl_status listen_at(union ip_address *address, uint16_t port, tl_listener *listener)
{
    char text[ADDRESS_TEXT_SIZE];
    socklen_t size = address_size(address);
    address_set_port(address, port);
    address_format(address, size, text);
    int fd = address_listen(address, size, SOCK_STREAM);
    if (fd < 0)
        return FAIL(errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? TL_ERR_UNSUPPORTED
                                                                    : TL_ERR_SYSTEM,
                    "cannot listen on %s: %m", text);
    listener->sockets[listener->socket_count++] = fd;
    if (getsockname(fd, &address->any, &size))
        return FAIL(TL_ERR_SYSTEM, "cannot learn the port that %s got: %m", text);
    text_append(listener->description, sizeof listener->description, "%s%s",
                listener->socket_count > 1 ? ", " : "", address_format(address, size, text));
    return TL_OK;
}

static tl_status listen_everywhere(struct endpoints *local, uint16_t port, tl_listener *listener)
{
    union ip_address any = {.v6 = {.sin6_family = AF_INET6}};
    tl_status status = listen_at(&any, port, listener);
    if (status == TL_ERR_UNSUPPORTED) {
        any.any.sa_family = AF_INET;
        status = listen_at(&any, port, listener);
    }
    for (size_t i = 0; i < local->count; i++)
        address_set_port(&local->addresses[i], address_port(&any));
    return status;
}

tl_status endpoints_listen(struct endpoints *local, uint16_t port, tl_listener *listener)
{
    tl_status status = TL_OK;
    size_t kept = 0;
    for (size_t i = 0; i < local->count && status != TL_ERR_SYSTEM; i++) {
        /* One port for all, where it is free, so that `advertise` has one to default to. */
        uint16_t shared = kept ? address_port(&local->addresses[0]) : port;
        status = listen_at(&local->addresses[i], shared, listener);
        if (status == TL_ERR_SYSTEM && shared != port)
            status = listen_at(&local->addresses[i], port, listener);
        if (!status)
            local->addresses[kept++] = local->addresses[i];
    }
    local->count = kept;
    return status == TL_ERR_UNSUPPORTED && kept ? TL_OK : status;
}

static tl_status find_advertised(const char *list, uint16_t port, struct endpoints *advertised)
{
    char item[NI_MAXHOST];
    while (text_next_item(&list, item, sizeof item)) {
        struct endpoints found;
        if (address_resolve(item, port, found.addresses, TL_MAX_ROUTES, &found.count))
            return FAIL(TL_ERR_INVALID, "advertise: %s", tl_last_error());
        for (size_t i = 0; i < found.count; i++) {
            if (address_is_link_local(&found.addresses[i]))
                return FAIL(TL_ERR_INVALID,
                            "advertise: '%s' is link-local, and its zone means nothing to a peer",
                            item);
            endpoints_add(advertised, &found.addresses[i]);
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
    struct endpoints local = {0}, advertised = {0};
    bool everywhere;
    tl_status status = find_local(site->interfaces, &local, &everywhere);
    if (!status)
        status =
            (everywhere ? listen_everywhere : endpoints_listen)(&local, site->tcp_port, listener);
    if (!status)
        status = find_advertised(site->advertise, address_port(&local.addresses[0]), &advertised);
    if (status)
        return status;
    for (size_t i = 0; i < advertised.count; i++)
        encode(listener, &advertised.addresses[i], FOR_THIS_NETWORK | FOR_OTHERS);
    for (size_t i = 0; i < local.count && !advertised.count; i++) {
        const union ip_address *address = &local.addresses[i];
        encode(listener, address, address_is_loopback(address) ? FOR_THIS_NETWORK : FOR_OTHERS);
    }
    return TL_OK;
}

tl_status tcp_find_routes(const tl_site *site, const tl_remote *remote, tl_route *routes,
                          size_t *count)
{
    /* Loopback comes first in the list, and a wrong guess there is refused at once. */
    unsigned wanted = remote->distance == TL_SAME_NETWORK       ? FOR_THIS_NETWORK
                      : remote->distance == TL_UNKNOWN_DISTANCE ? FOR_THIS_NETWORK | FOR_OTHERS
                                                                : FOR_OTHERS;
    struct reader reader = {.next = remote->address, .left = remote->address_size};
    for (*count = 0; reader.left && *count < TL_MAX_ROUTES;) {
        union ip_address address;
        if (!(decode(&reader, &address) & wanted))
            continue;
        tl_route *route = &routes[(*count)++];
        *route = (tl_route){.address_size = address_size(&address), .socket_type = SOCK_STREAM};
        memcpy(&route->address, &address, route->address_size);
    }
    if (*count > 1 && remote->distance != TL_SAME_NETWORK &&
        !routes_name_interfaces(site->interfaces, routes, *count))
        return FAIL(TL_ERR_SYSTEM, "cannot list this host's interfaces: %m");
    if (*count)
        return TL_OK;
    return FAIL(TL_ERR_UNREACHABLE, "%s",
                remote->distance == TL_SAME_NETWORK
                    ? "the peer is in this network namespace, whose loopback interface is down"
                    : "the peer listens on loopback only; set its TOWLINE_INTERFACES");
}
