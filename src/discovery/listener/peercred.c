#include "discovery/listener/peercred.h"

#include "platform/fd.h"
#include "platform/text.h"

#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define OVERFLOW_USER 65534

#define DENY(reason, ...)                                                                    \
    FAIL(TL_ERR_DENIED,                                                                      \
         reason ", and without a secret only one user in one network namespace is trusted; " \
                "%s",                                                                        \
         ##__VA_ARGS__, SECRET_REMEDY)

socklen_t unix_socket_address(const uint8_t id[SOCKET_ID_SIZE], struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX, .sun_path = "\0towline-listener-"};
    char *name = address->sun_path + 1;
    for (size_t i = 0; i < SOCKET_ID_SIZE; i++)
        text_append(name, sizeof address->sun_path - 1, "%02x", id[i]);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
}

/* In a user namespace, all the users that it does not map look like one. */
static bool every_user_is_mapped(void)
{
    char line[64] = "";
    FILE *map = fopen("/proc/self/uid_map", "re");
    if (!map)
        return false;
    bool is_whole = fgets(line, sizeof line, map) && strstr(line, " 4294967295");
    fclose(map);
    return is_whole;
}

tl_status peercred_check_user(int socket)
{
    struct ucred other;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}))
        return DENY("the kernel does not say who the other end is (%m)");
    if (other.uid != geteuid())
        return DENY("the other end is user %u and this one user %u", other.uid, geteuid());
    if (other.uid != OVERFLOW_USER || every_user_is_mapped())
        return TL_OK;
    return fd_is_scarce() ? FAIL(TL_ERR_DISCONNECTED, FD_SHORTAGE)
                          : DENY("this user namespace cannot tell who the other end is");
}

static struct sockaddr_in6 as_ipv6(const union ip_address *address)
{
    if (address->any.sa_family == AF_INET6)
        return address->v6;
    struct sockaddr_in6 mapped = {.sin6_family = AF_INET6, .sin6_port = address->v4.sin_port};
    mapped.sin6_addr.s6_addr16[5] = UINT16_MAX;
    mapped.sin6_addr.s6_addr32[3] = address->v4.sin_addr.s_addr;
    return mapped;
}

static bool same_host(const struct sockaddr_in6 *a, const struct sockaddr_in6 *b)
{
    return memcmp(&a->sin6_addr, &b->sin6_addr, sizeof a->sin6_addr) == 0;
}

static tl_status check_is_interface(const struct sockaddr_in6 *address)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return FAIL(TL_ERR_DISCONNECTED, "cannot list this host's addresses: %m");
    bool found = false;
    for (const struct ifaddrs *entry = all; entry && !found; entry = entry->ifa_next) {
        int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
        if (family != AF_INET && family != AF_INET6)
            continue;
        union ip_address own = {0};
        memcpy(&own, entry->ifa_addr, family == AF_INET ? sizeof own.v4 : sizeof own.v6);
        struct sockaddr_in6 mapped = as_ipv6(&own);
        found = same_host(&mapped, address) && mapped.sin6_scope_id == address->sin6_scope_id;
    }
    freeifaddrs(all);
    return found ? TL_OK : DENY("the listener is on another host or in another container");
}

tl_status dialled_address_find(int socket, struct sockaddr_in6 *dialled)
{
    union ip_address address = {0};
    if (getpeername(socket, &address.any, &(socklen_t){sizeof address}))
        return FAIL(TL_ERR_DISCONNECTED, "the connection was closed");
    *dialled = as_ipv6(&address);
    return address_is_loopback(&address) ? TL_OK : check_is_interface(dialled);
}

tl_status dialled_address_check(const tl_listener *ports, const struct sockaddr_in6 *dialled)
{
    for (size_t i = 0; i < ports->socket_count; i++) {
        union ip_address address = {0};
        if (getsockname(ports->sockets[i], &address.any, &(socklen_t){sizeof address}))
            continue;
        struct sockaddr_in6 bound = as_ipv6(&address);
        bool takes_any =
            address.any.sa_family == AF_INET6
                ? IN6_IS_ADDR_UNSPECIFIED(&bound.sin6_addr)
                : !address.v4.sin_addr.s_addr && IN6_IS_ADDR_V4MAPPED(&dialled->sin6_addr);
        if (bound.sin6_port == dialled->sin6_port && (takes_any || same_host(&bound, dialled)))
            return TL_OK;
    }
    return DENY("the call was relayed from another address");
}
