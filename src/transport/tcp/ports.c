#include "transport/tcp/ports.h"

#include "transport/tcp/endpoints.h"

#include <stdlib.h>
#include <string.h>

static tl_status resolve(const char *text, struct address_list *addresses, struct port_range *range)
{
    /* The resolver would take a bare number for an IPv4 address, and a bare range for a name. */
    if (!text[strspn(text, "0123456789-")])
        return FAIL(TL_ERR_INVALID, "'%s' is not an address; write host:port", text);
    return address_list_resolve(addresses, text, range);
}

static tl_status no_port(const char *text)
{
    return FAIL(TL_ERR_INVALID, "'%s' has no port; write host:port or [IPv6]:port", text);
}

tl_status ports_resolve(const char *text, struct address_list *addresses)
{
    char *trimmed = text_trimmed(text);
    if (!trimmed)
        return FAIL_NO_MEMORY("an address");
    /* Waiting for a name is no use without a port. */
    tl_status status = address_has_name(trimmed) && !strchr(trimmed, ':')
                           ? no_port(trimmed)
                           : resolve(trimmed, addresses, NULL);
    if (!status && !address_port(addresses->at))
        status = no_port(trimmed);
    free(trimmed);
    return status;
}

static tl_status open_on_interfaces(const char *text, const char *interfaces, tl_listener *ports)
{
    struct port_range range = {0};
    if (*text && text_to_ports(text + 1, &range))
        return FAIL(TL_ERR_INVALID, "the port in '%s' is wrong: %s", text, tl_last_error());
    tl_site site = {.interfaces = interfaces,
                    .advertise = "",
                    .first_port = range.first,
                    .last_port = range.last};
    return tcp_listen(&site, ports);
}

/* A name may stand for addresses that this host lacks, as "localhost" does without IPv6. */
static tl_status open_on_host(const char *text, tl_listener *ports)
{
    struct address_list found = {0};
    struct port_range range = {0};
    tl_status status = resolve(text, &found, &range);
    if (!status && endpoints_listen(&found, range, ports))
        status = TL_ERR_SYSTEM;
    free(found.at);
    return status;
}

static tl_status find_port(const tl_listener *ports, uint16_t *port)
{
    union ip_address address = {0};
    if (getsockname(ports->sockets[0], &address.any, &(socklen_t){sizeof address}))
        return FAIL(TL_ERR_SYSTEM, "cannot learn the listener's port: %m");
    *port = address_port(&address);
    return TL_OK;
}

tl_status ports_open(const char *text, const char *interfaces, tl_listener *ports, uint16_t *port)
{
    char *trimmed = text_trimmed(text);
    if (!trimmed)
        return FAIL_NO_MEMORY("an address");
    bool has_host = *trimmed && strrchr(trimmed, ':') != trimmed;
    memset(ports, 0, sizeof *ports);
    tl_status status =
        has_host ? open_on_host(trimmed, ports) : open_on_interfaces(trimmed, interfaces, ports);
    if (!status && (status = find_port(ports, port)))
        ports_close(ports);
    free(trimmed);
    return status;
}

void ports_close(tl_listener *ports)
{
    endpoints_close(ports);
}
