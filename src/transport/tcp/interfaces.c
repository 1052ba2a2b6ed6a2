/* Which of this host's interfaces lead to a peer's addresses. */
#include "platform/fd.h"
#include "platform/text.h"
#include "transport/tcp/endpoints.h"

#include <errno.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

bool interface_matches(const struct ifaddrs *entry, const char *wanted)
{
    char text[NI_MAXHOST] = "";
    getnameinfo(entry->ifa_addr, address_size((const union ip_address *)entry->ifa_addr), text,
                sizeof text, NULL, 0, NI_NUMERICHOST);
    return !strcasecmp(wanted, "all") || !strcasecmp(wanted, entry->ifa_name) ||
           !strcasecmp(wanted, text);
}

static bool is_allowed(const struct ifaddrs *entry, const char *allowed)
{
    char item[ADDRESS_TEXT_SIZE];
    bool has_items = false;
    for (; text_next_item(&allowed, item, sizeof item); has_items = true) {
        if (interface_matches(entry, item))
            return true;
    }
    return !has_items;
}

/* Whether the address is the entry's own, or with a mask, in its subnet. */
static bool is_at(const struct ifaddrs *entry, const union ip_address *address,
                  const struct sockaddr *mask)
{
    if (!entry->ifa_addr || entry->ifa_addr->sa_family != address->any.sa_family ||
        !(entry->ifa_flags & IFF_UP))
        return false;
    bool is_v4 = address->any.sa_family == AF_INET;
    size_t start =
        is_v4 ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
    size_t end = start + (is_v4 ? sizeof(struct in_addr) : sizeof(struct in6_addr));
    const uint8_t *ours = (const uint8_t *)entry->ifa_addr, *theirs = (const uint8_t *)address;
    for (size_t i = start; i < end; i++) {
        if ((ours[i] ^ theirs[i]) & (mask ? ((const uint8_t *)mask)[i] : 0xff))
            return false;
    }
    return true;
}

static const struct ifaddrs *owner_of(const struct ifaddrs *all, const union ip_address *address)
{
    while (all && !is_at(all, address, NULL))
        all = all->ifa_next;
    return all;
}

/* Connecting a datagram socket only consults the routing table. */
static const struct ifaddrs *kernels_choice(const struct ifaddrs *all, const union ip_address *to)
{
    union ip_address from = {0};
    int probe = FD_OPEN(socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (probe >= 0 && !connect(probe, &to->any, address_size(to)))
        getsockname(probe, &from.any, &(socklen_t){sizeof from});
    fd_close(&probe);
    return owner_of(all, &from);
}

static bool is_taken(const struct ifaddrs *entry, const tl_route *routes, const tl_route *route)
{
    for (const tl_route *earlier = routes; earlier < route; earlier++) {
        if (earlier->address.ss_family == route->address.ss_family &&
            !strcmp(earlier->interface, entry->ifa_name))
            return true;
    }
    return false;
}

/* The kernel sends everything for a subnet through its first interface there. */
static const struct ifaddrs *spare_in_subnet(const struct ifaddrs *all, const char *allowed,
                                             const tl_route *routes, const tl_route *route)
{
    const union ip_address *to = (const union ip_address *)&route->address;
    while (all && !(is_at(all, to, all->ifa_netmask) && is_allowed(all, allowed) &&
                    !is_taken(all, routes, route)))
        all = all->ifa_next;
    return all;
}

bool routes_name_interfaces(const char *allowed, tl_route *routes, size_t count)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return !fd_is_shortage(errno);
    for (tl_route *route = routes; route < routes + count; route++) {
        const union ip_address *to = (const union ip_address *)&route->address;
        /* An address that both hosts have, such as that of a container bridge, leads nowhere. */
        const struct ifaddrs *entry = owner_of(all, to) ? NULL : kernels_choice(all, to);
        if (entry && (is_taken(entry, routes, route) || !is_allowed(entry, allowed))) {
            const struct ifaddrs *spare = spare_in_subnet(all, allowed, routes, route);
            route->needs_binding = spare;
            entry = spare || !is_allowed(entry, allowed) ? spare : entry;
        }
        if (entry)
            snprintf(route->interface, sizeof route->interface, "%s", entry->ifa_name);
    }
    freeifaddrs(all);
    tl_route unnamed[TL_MAX_ROUTES];
    size_t named_count = 0, unnamed_count = 0;
    for (size_t i = 0; i < count; i++)
        *(*routes[i].interface ? &routes[named_count++] : &unnamed[unnamed_count++]) = routes[i];
    memcpy(routes + named_count, unnamed, unnamed_count * sizeof *unnamed);
    return true;
}
