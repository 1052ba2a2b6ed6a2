#include "transport/tcp/ports.h"

#include "platform/fd.h"
#include "platform/text.h"
#include "transport/tcp/endpoints.h"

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

static tl_status find_port(const tl_listener *ports, uint16_t *port)
{
    for (size_t i = 0; i < ports->socket_count; i++) {
        union ip_address address = {0};
        if (getsockname(ports->sockets[i], &address.any, &(socklen_t){sizeof address}))
            return FAIL(TL_ERR_SYSTEM, "cannot learn the listener's port: %m");
        if (i && address_port(&address) != *port)
            return FAIL(TL_ERR_BUSY, "no port is free on every interface");
        *port = address_port(&address);
    }
    return TL_OK;
}

static tl_status open_on_interfaces(const char *text, const char *interfaces, tl_listener *ports)
{
    uint64_t port = 0;
    if (*text && text_to_integer(text + 1, 0, UINT16_MAX, &port))
        return FAIL(TL_ERR_INVALID, "the port in '%s' is wrong: %s", text, tl_last_error());
    tl_site site = {.interfaces = interfaces, .advertise = "", .tcp_port = (uint16_t)port};
    return tcp_listen(&site, ports);
}

/* A name may stand for addresses that this host lacks, as "localhost" does without IPv6. */
static tl_status open_on_host(const char *text, tl_listener *ports)
{
    struct endpoints found, distinct = {0};
    tl_status status = resolve(text, found.addresses, &found.count);
    if (status)
        return status;
    for (size_t i = 0; i < found.count; i++)
        endpoints_add(&distinct, &found.addresses[i]);
    return endpoints_listen(&distinct, address_port(found.addresses), ports) ? TL_ERR_SYSTEM
                                                                             : TL_OK;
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
