/* Socket addresses, to and from text. */
#pragma once

#include "platform/text.h"

#include <netinet/in.h>
#include <towline/plugin.h>

#define ADDRESS_TEXT_SIZE 128

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Distinct addresses. A list begins zeroed, and its owner frees `at`. */
struct address_list {
    union ip_address *at;
    size_t count;
};

/* Ignores an address that the list has already. */
tl_status address_list_add(struct address_list *list, const union ip_address *address);

/* Adds every address that the text stands for: "host", "host:80", "10.0.0.1:80", "::1", "[::1]:80"
 * or "[fe80::1%eth0]:80". A bare IPv6 address never has a port. A host name is looked up, which may
 * block. With `ports`, the port may be a range, which is stored there and not in the addresses.
 * Errors: TL_ERR_UNREACHABLE for a name that may resolve later, TL_ERR_INVALID. */
tl_status address_list_resolve(struct address_list *list, const char *text,
                               struct port_range *ports);

/* As address_list_resolve(), for the first `capacity` addresses. */
tl_status address_resolve(const char *text, uint16_t default_port, union ip_address *addresses,
                          size_t capacity, size_t *count);

/* Whether resolving the text needs the name service, and so may block. */
bool address_has_name(const char *text);

socklen_t address_size(const union ip_address *address);
uint16_t address_port(const union ip_address *address);
void address_set_port(union ip_address *address, uint16_t port);
bool address_is_loopback(const union ip_address *address);
bool address_is_link_local(const union ip_address *address);

/* Prints an IP or a Unix address, and returns `text`. */
const char *address_format(const void *address, socklen_t size, char text[ADDRESS_TEXT_SIZE]);

/* A non-blocking socket from FD_OPEN that listens at the address, or -1 with errno. */
int address_listen(const void *address, socklen_t size, int socket_type);
