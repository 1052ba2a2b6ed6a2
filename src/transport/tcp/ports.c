#include "transport/tcp/ports.h"

#include "platform/fd.h"
#include "platform/text.h"
#include "transport/builtin.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A port that the kernel picks for one address may be taken on the next. */
#define PICKS 8

static tl_status resolve(const char *text, union ip_address addresses[TL_MAX_ROUTES], size_t *count)
{
    /* The resolver would take a bare number for an IPv4 address. */
    if (!text[strspn(text, "0123456789")])
        return FAIL(TL_ERR_INVALID, "'%s' is not an address; write host:port", text);
    return address_resolve(text, 0, addresses, TL_MAX_ROUTES, count);
}

tl_status ports_resolve(const char *text, union ip_address addresses[TL_MAX_ROUTES], size_t *count)
{
    char *trimmed = text_trimmed(text);
    tl_status status = trimmed ? resolve(trimmed, addresses, count) : FAIL_NO_MEMORY("an address");
    if (!status && !address_port(addresses))
        status = FAIL(TL_ERR_INVALID, "'%s' has no port; write host:port or [IPv6]:port", trimmed);
    free(trimmed);
    return status;
}

/* 0, with an error, if the kernel does not say. */
static uint16_t bound_port(int socket)
{
    union ip_address address = {0};
    if (getsockname(socket, &address.any, &(socklen_t){sizeof address}))
        error_set("cannot learn the listener's port: %m");
    return address_port(&address);
}

static tl_status find_port(const tl_listener *ports, uint16_t *port)
{
    if (!(*port = bound_port(ports->sockets[0])))
        return TL_ERR_SYSTEM;
    for (size_t i = 1; i < ports->socket_count; i++) {
        if (bound_port(ports->sockets[i]) != *port)
            return FAIL(TL_ERR_BUSY, "no port is free on every interface");
    }
    return TL_OK;
}

static tl_status open_on_interfaces(const char *text, const char *interfaces, tl_listener *ports)
{
    uint64_t port = 0;
    if (*text && text_to_integer(text + 1, 0, UINT16_MAX, &port))
        return FAIL(TL_ERR_INVALID, "the port in '%s' is wrong: %s", text, tl_last_error());
    tl_site site = {.interfaces = interfaces, .advertise = "", .tcp_port = (uint16_t)port};
    return tcp_transport.listen(&site, ports);
}

static bool repeats_earlier(const union ip_address *addresses, size_t index)
{
    for (size_t i = 0; i < index; i++) {
        if (memcmp(&addresses[i], &addresses[index], address_size(&addresses[index])) == 0)
            return true;
    }
    return false;
}

/* A name may stand for addresses that this host lacks, as "localhost" does without IPv6. */
static tl_status open_on_host(const char *text, tl_listener *ports)
{
    union ip_address addresses[TL_MAX_ROUTES];
    size_t count;
    tl_status status = resolve(text, addresses, &count);
    if (status)
        return status;
    for (size_t i = 0; i < count; i++) {
        if (repeats_earlier(addresses, i))
            continue;
        union ip_address address = addresses[i];
        bool is_picked = ports->socket_count && !address_port(&address);
        if (is_picked)
            address_set_port(&address, bound_port(ports->sockets[0]));
        char shown[ADDRESS_TEXT_SIZE];
        address_format(&address, address_size(&address), shown);
        int fd = address_listen(&address, address_size(&address), SOCK_STREAM);
        if (fd >= 0) {
            ports->sockets[ports->socket_count++] = fd;
            continue;
        }
        bool is_absent = errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL;
        error_set("cannot listen on %s: %m", shown);
        if (!is_absent)
            return is_picked ? TL_ERR_BUSY : TL_ERR_SYSTEM;
    }
    return ports->socket_count ? TL_OK : TL_ERR_SYSTEM;
}

tl_status ports_open(const char *text, const char *interfaces, tl_listener *ports, uint16_t *port)
{
    char *trimmed = text_trimmed(text);
    if (!trimmed)
        return FAIL_NO_MEMORY("an address");
    bool has_host = *trimmed && strrchr(trimmed, ':') != trimmed;
    tl_status status = TL_ERR_BUSY;
    for (int pick = 0; pick < PICKS && status == TL_ERR_BUSY; pick++) {
        *ports = (tl_listener){0};
        status = has_host ? open_on_host(trimmed, ports)
                          : open_on_interfaces(trimmed, interfaces, ports);
        if (status || (status = find_port(ports, port)))
            ports_close(ports);
    }
    free(trimmed);
    return status == TL_ERR_BUSY ? TL_ERR_SYSTEM : status;
}

void ports_close(tl_listener *ports)
{
    while (ports->socket_count)
        fd_close(&ports->sockets[--ports->socket_count]);
}
