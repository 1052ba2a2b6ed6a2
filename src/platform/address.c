#include "platform/address.h"

#include "platform/error.h"
#include "platform/fd.h"
#include "platform/util.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

/* Points `port` at the text after the colon, or at NULL. */
static tl_status split_host_and_port(const char *text, char host[NI_MAXHOST], const char **port)
{
    const char *start = text, *end = text + strlen(text), *colon = strchr(text, ':');
    if (*text == '[') {
        start = text + 1;
        end = strchr(text, ']');
        if (!end || (end[1] && end[1] != ':'))
            return FAIL(TL_ERR_INVALID, "'%s' is not an address; write [IPv6]:port", text);
        colon = end[1] ? end + 1 : NULL;
    } else if (colon && !strchr(colon + 1, ':')) {
        end = colon;
    } else {
        colon = NULL;
    }
    if (end == start || end - start >= NI_MAXHOST)
        return FAIL(TL_ERR_INVALID, "'%s' has no usable host", text);
    snprintf(host, NI_MAXHOST, "%.*s", (int)(end - start), start);
    *port = colon ? colon + 1 : NULL;
    return TL_OK;
}

/* False for numeric addresses, and for text that no name service will ever resolve. */
static bool is_host_name(const char *host)
{
    return host[strspn(host, "0123456789.")] && !strpbrk(host, ":/\\,;@=$%(){}<>*?\"' \t\r\n");
}

bool address_has_name(const char *text)
{
    char host[NI_MAXHOST];
    const char *port;
    return !split_host_and_port(text + strspn(text, " \t\r\n"), host, &port) && is_host_name(host);
}

tl_status address_list_add(struct address_list *list, const union ip_address *address)
{
    for (size_t i = 0; i < list->count; i++) {
        if (memcmp(&list->at[i], address, address_size(address)) == 0)
            return TL_OK;
    }
    union ip_address *grown = realloc(list->at, (list->count + 1) * sizeof *grown);
    if (!grown)
        return FAIL_NO_MEMORY("an address");
    list->at = grown;
    grown[list->count++] = *address;
    return TL_OK;
}

static tl_status look_up(struct address_list *list, const char *host, uint16_t port)
{
    bool is_ipv6 = strchr(host, ':');
    struct addrinfo *found,
        hints = {.ai_socktype = SOCK_STREAM, .ai_flags = is_host_name(host) ? 0 : AI_NUMERICHOST};
    int error = getaddrinfo(host, NULL, &hints, &found);
    /* The resolver needs descriptors, and without them reports that there is no such name. */
    if (error)
        return FAIL(is_host_name(host) ? TL_ERR_UNREACHABLE : TL_ERR_INVALID,
                    "cannot resolve '%s': %s%s", host, gai_strerror(error),
                    is_ipv6          ? "; an IPv6 address with a port is written [address]:port"
                    : fd_is_scarce() ? "; " FD_SHORTAGE
                                     : "");
    tl_status status = TL_OK;
    for (struct addrinfo *entry = found; entry && !status; entry = entry->ai_next) {
        union ip_address address;
        memset(&address, 0, sizeof address);
        memcpy(&address, entry->ai_addr, entry->ai_addrlen);
        address_set_port(&address, port);
        status = address_list_add(list, &address);
    }
    freeaddrinfo(found);
    return status;
}

tl_status address_list_resolve(struct address_list *list, const char *text,
                               struct port_range *ports)
{
    char host[NI_MAXHOST];
    const char *port;
    tl_status status = split_host_and_port(text, host, &port);
    if (status)
        return status;
    uint64_t number = 0;
    if (port &&
        (ports ? text_to_ports(port, ports) : text_to_integer(port, 0, UINT16_MAX, &number)))
        return FAIL(TL_ERR_INVALID, "the port in '%s' is wrong: %s", text, tl_last_error());
    return look_up(list, host, (uint16_t)number);
}

tl_status address_resolve(const char *text, uint16_t default_port, union ip_address *addresses,
                          size_t capacity, size_t *count)
{
    struct address_list list = {0};
    tl_status status = address_list_resolve(&list, text, NULL);
    *count = MIN(list.count, capacity);
    for (size_t i = 0; i < *count; i++) {
        addresses[i] = list.at[i];
        address_set_port(&addresses[i], address_port(&addresses[i]) ?: default_port);
    }
    free(list.at);
    return status;
}

socklen_t address_size(const union ip_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

/* Both families keep the port in one place. */
uint16_t address_port(const union ip_address *address)
{
    return ntohs(address->v4.sin_port);
}

void address_set_port(union ip_address *address, uint16_t port)
{
    address->v4.sin_port = htons(port);
}

bool address_is_loopback(const union ip_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(v6) ||
           (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
}

bool address_is_link_local(const union ip_address *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

const char *address_format(const void *address, socklen_t size, char text[ADDRESS_TEXT_SIZE])
{
    int family = ((const struct sockaddr *)address)->sa_family;
    if (family == AF_UNIX) {
        const char *path = ((const struct sockaddr_un *)address)->sun_path;
        int length = (int)size - (int)offsetof(struct sockaddr_un, sun_path) - 1;
        if (length > 0)
            snprintf(text, ADDRESS_TEXT_SIZE, "%c%.*s", *path ? *path : '@', length, path + 1);
        else
            snprintf(text, ADDRESS_TEXT_SIZE, "this host");
        return text;
    }
    char host[96] = "?", port[8] = "?";
    getnameinfo(address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, ADDRESS_TEXT_SIZE, family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return text;
}

int address_listen(const void *address, socklen_t size, int socket_type)
{
    int family = ((const struct sockaddr *)address)->sa_family, on = 1, off = 0;
    int fd = FD_OPEN(socket(family, socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return -1;
    if ((family != AF_UNIX && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on)) ||
        (family == AF_INET6 && setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off)) ||
        bind(fd, address, size) || listen(fd, SOMAXCONN))
        fd_close(&fd);
    return fd;
}
