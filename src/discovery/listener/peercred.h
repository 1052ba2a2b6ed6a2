/* Authentication without a secret. The TCP port only names an abstract Unix socket, where
 * SO_PEERCRED identifies both ends. The name is random only so that nobody can bind it first.
 *
 * A hostile port could name the Unix socket of another of our listeners, and so misdirect the
 * request. So the client checks that the address it dialled is this host's, and the listener checks
 * that the address is one that it listens on.
 */
#pragma once

#include "discovery/listener/messages.h"

#include <sys/un.h>

socklen_t unix_socket_address(const uint8_t id[SOCKET_ID_SIZE], struct sockaddr_un *address);

/* Errors: TL_ERR_DENIED unless the other end of the socket is this process's user. */
tl_status peercred_check_user(int socket);

/* The address at which a caller's TCP socket arrived, with IPv4 mapped into IPv6.
 * Errors: TL_ERR_DENIED unless it is in this network namespace, TL_ERR_DISCONNECTED. */
tl_status dialled_address_find(int socket, struct sockaddr_in6 *dialled);

/* Errors: TL_ERR_DENIED unless one of the listening sockets takes calls to that address. */
tl_status dialled_address_check(const tl_listener *ports, const struct sockaddr_in6 *dialled);
