/* What callers and listeners say to each other; docs/protocol.md lays it out.
 *
 * The listener speaks first, so a caller sends nothing to another program's port. Only the greeting
 * travels before both ends are trusted, and it holds nothing secret.
 */
#pragma once

#include "platform/address.h"
#include "platform/util.h"

#include <towline/towline.h>

#define SOCKET_ID_SIZE 16
#define GREETING_SIZE (8 + SOCKET_ID_SIZE)
#define MESSAGE_HEADER_SIZE 24
#define MAX_CONTENT_SIZE ((size_t)TL_MAX_METADATA)

/* How long each end waits for the handshake, unless `stall_timeout` is shorter. */
#define HANDSHAKE_TIME (10 * SECOND)

#define SECRET_REMEDY "set TOWLINE_SECRET to the same value on both ends"

struct greeting {
    bool has_secret;
    uint8_t unix_socket[SOCKET_ID_SIZE]; /* its id; used only without a secret */
};

enum request { REQUEST_FETCH = 1, REQUEST_ANNOUNCE, REQUEST_WITHDRAW };

/* Comes before the content of a request or a reply. */
struct message_header {
    uint16_t code; /* a request, or a reply's status, negated */
    uint32_t size;
    struct sockaddr_in6 dialled; /* in a request, the address that the caller reached */
};

void greeting_encode(uint8_t bytes[GREETING_SIZE], const struct greeting *greeting);
/* Checks the `size` bytes that have come, and fills `greeting` once they are all there. */
tl_status greeting_decode(const uint8_t *bytes, size_t size, struct greeting *greeting);

void message_header_encode(uint8_t bytes[MESSAGE_HEADER_SIZE], const struct message_header *header);
tl_status message_header_decode(const uint8_t bytes[MESSAGE_HEADER_SIZE],
                                struct message_header *header);
