/* This host's interfaces: which addresses to offer, and which interfaces lead to a peer's. */
#include "platform/fd.h"
#include "transport/tcp/endpoints.h"

#include <errno.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>

/* `wanted` is an interface's name, one of its addresses, or "all". */
static bool interface_matches(const struct ifaddrs *entry, const char *wanted)
{
    if (!strcasecmp(wanted, "all") || !strcasecmp(wanted, entry->ifa_name))
        return true;
    char text[NI_MAXHOST] = "";
    if (strpbrk(wanted, ".:"))
        getnameinfo(entry->ifa_addr, address_size((const union ip_address *)entry->ifa_addr), text,
                    sizeof text, NULL, 0, NI_NUMERICHOST);
    return !strcasecmp(wanted, text);
}

/* ---- This agent's addresses ---- */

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

/* A host may have hundreds of containers' bridges, which seldom lead a peer to it. */
static bool is_unlikely(const struct ifaddrs *entry, int probe)
{
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    struct ifreq request = {.ifr_data = (void *)&driver};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", entry->ifa_name);
    return !(entry->ifa_flags & IFF_RUNNING) ||
           (!ioctl(probe, SIOCETHTOOL, &request) && !strcmp(driver.driver, "bridge"));
}

static tl_status add_matching(struct address_list *list, const struct ifaddrs *all,
                              const char *wanted, bool is_required)
{
    bool has_match = false;
    tl_status status = TL_OK;
    for (const struct ifaddrs *entry = all; entry && !status; entry = entry->ifa_next) {
        union ip_address address;
        if (usable_address(entry, &address) && interface_matches(entry, wanted)) {
            status = address_list_add(list, &address);
            has_match = true;
        }
    }
    return is_required && !has_match ? no_such_interface(all, wanted) : status;
}

static tl_status add_likely(struct address_list *list, const struct ifaddrs *all)
{
    int probe = FD_OPEN(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    tl_status status = TL_OK;
    for (const struct ifaddrs *entry = all; entry && !status; entry = entry->ifa_next) {
        union ip_address address;
        if (usable_address(entry, &address) && !is_unlikely(entry, probe))
            status = address_list_add(list, &address);
    }
    fd_close(&probe);
    return status;
}

tl_status interfaces_list(const char *chosen, struct address_list *local, bool *is_all)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return FAIL(TL_ERR_UNSUPPORTED, "cannot list the network interfaces: %m");
    tl_status status =
        add_matching(local, all, "127.0.0.1", false) ?: add_matching(local, all, "::1", false);
    char item[ADDRESS_TEXT_SIZE];
    *is_all = !text_next_item(&(const char *){chosen}, item, sizeof item);
    while (!status && text_next_item(&chosen, item, sizeof item)) {
        if (!strcasecmp(item, "all"))
            *is_all = true;
        else
            status = add_matching(local, all, item, true);
    }
    if (!status && *is_all)
        status = add_likely(local, all) ?: add_matching(local, all, "all", false);
    freeifaddrs(all);
    if (!status && !local->count)
        status = FAIL(TL_ERR_UNSUPPORTED, "no network interface is up");
    return status;
}

/* ---- Routes to a peer ---- */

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

enum reach { ON_LINK, BY_GATEWAY, BY_NO_INTERFACE, REACHES };

static enum reach reach_of(const struct ifaddrs *all, const tl_route *route)
{
    if (!*route->interface)
        return BY_NO_INTERFACE;
    while (all && !is_at(all, (const union ip_address *)&route->address, all->ifa_netmask))
        all = all->ifa_next;
    return all ? ON_LINK : BY_GATEWAY;
}

/* Routes of equal reach keep the peer's order. */
static tl_status sort_routes(const struct ifaddrs *all, tl_route *routes, size_t count)
{
    struct ranked {
        tl_route route;
        enum reach reach;
    } *ranked = malloc(count * sizeof *ranked);
    if (!ranked)
        return FAIL_NO_MEMORY("a peer's addresses");
    for (size_t i = 0; i < count; i++)
        ranked[i] = (struct ranked){routes[i], reach_of(all, &routes[i])};
    for (enum reach reach = ON_LINK; reach < REACHES; reach++) {
        for (size_t i = 0; i < count; i++) {
            if (ranked[i].reach == reach)
                *routes++ = ranked[i].route;
        }
    }
    free(ranked);
    return TL_OK;
}

tl_status routes_name_interfaces(const char *allowed, tl_route *routes, size_t count)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return fd_is_shortage(errno) ? FAIL(TL_ERR_SYSTEM, "cannot list this host's interfaces: %m")
                                     : TL_OK;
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
    tl_status status = sort_routes(all, routes, count);
    freeifaddrs(all);
    return status;
}
