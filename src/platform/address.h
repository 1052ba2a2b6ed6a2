/* Socket addresses, to and from text. */
#pragma once

#include <netinet/in.h>
#include <towline/plugin.h>

#define ADDRESS_TEXT_SIZE 128

union ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Takes "host", "host:80", "10.0.0.1:80", "::1", "[::1]:80" and "[fe80::1%eth0]:80". A bare IPv6
 * address never has a port. A host name is looked up, which may block. Stores at most `capacity`
 * addresses. */
tl_status address_resolve(const char *text, uint16_t default_port, union ip_address *addresses,
                          size_t capacity, size_t *count);

socklen_t address_size(const union ip_address *address);
uint16_t address_port(const union ip_address *address);
void address_set_port(union ip_address *address, uint16_t port);
bool address_is_loopback(const union ip_address *address);
bool address_is_link_local(const union ip_address *address);

/* Prints an IP or a Unix address, and returns `text`. */
const char *address_format(const void *address, socklen_t size, char text[ADDRESS_TEXT_SIZE]);

/* A non-blocking socket from FD_OPEN that listens at the address, or -1 with errno. */
int address_listen(const void *address, socklen_t size, int socket_type);
