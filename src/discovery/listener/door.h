/* Trust without a secret. The TCP port only names a door: an abstract Unix socket, where the kernel
 * tells each end who the other is. The name is no secret, and is random only so that nobody can
 * take it first.
 *
 * A stranger's port could name the door of another of our listeners. It would learn nothing, but
 * the call would go astray; so the caller checks that the address it reached is this host's, and
 * the listener that it is its own.
 */
#pragma once

#include "discovery/listener/messages.h"

#include <sys/un.h>

socklen_t door_address(const uint8_t id[DOOR_ID_SIZE], struct sockaddr_un *address);

/* Errors: TL_ERR_DENIED unless the other end of the socket is this process's user. */
tl_status door_check_user(int socket);

/* The address at which a caller's TCP socket arrived, with IPv4 mapped into IPv6.
 * Errors: TL_ERR_DENIED unless it is in this network namespace, TL_ERR_DISCONNECTED. */
tl_status door_find_dialled(int socket, struct sockaddr_in6 *dialled);

/* Errors: TL_ERR_DENIED unless one of the listening sockets takes calls to that address. */
tl_status door_check_dialled(const tl_listener *ports, const struct sockaddr_in6 *dialled);
