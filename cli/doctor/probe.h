/* A probe is one TCP connection of the doctor's own, to a listener or to an agent's `tcp_port`.
 *
 * An agent dials whichever address works and hides the rest, while a probe takes just one, and can
 * limit the size of its packets. After the handshake it sends only PINGs, which touch no memory of
 * the peer's and reach no application. Every call blocks, and gives TL_ERR_STALLED after silence.
 */
#pragma once

#include "discovery/listener/channel.h"
#include "discovery/listener/messages.h"

#include <errno.h>

#define LEAST_MTU 576 /* every IP network carries this */

struct probe {
    tl_route route;
    const struct secret *secret;
    int64_t timeout; /* for each wait */
    unsigned mtu;    /* the most that either end sends; 0 leaves it to the kernel */

    struct channel channel;
    int error;     /* the errno of a failed connect() */
    size_t unread; /* of the answer to the latest PING */
};

static inline const union ip_address *route_address(const tl_route *route)
{
    return (const union ip_address *)&route->address;
}

tl_route route_to(const union ip_address *address);
const char *route_format(const tl_route *route, char text[ADDRESS_TEXT_SIZE]);

/* These two connect. Close the probe afterwards, whether or not they fail.
 * Errors: TL_ERR_UNREACHABLE, with `error`; TL_ERR_PROTOCOL; TL_ERR_DISCONNECTED. */

tl_status probe_open_listener(struct probe *probe, struct greeting *greeting);
/* Errors also: TL_ERR_STALE if another agent answers; TL_ERR_METADATA if this one does, and refuses
 * the token; TL_ERR_DENIED for another secret; TL_ERR_LIMIT. */
tl_status probe_open_agent(struct probe *probe, const struct contact *contact);
void probe_close(struct probe *probe);

/* Takes the metadata of a listener that has our secret. Free it, also after a failure. */
tl_status probe_fetch(struct probe *probe, void **metadata, size_t *size);

/* Sends a PING with `padding` bytes, which the answer has too, and waits for that answer. */
tl_status probe_ping(struct probe *probe, size_t padding);
/* Goes on with a wait for a PING's answer that has stalled. */
tl_status probe_await_answer(struct probe *probe);

/* The largest packet that the kernel would send now. */
unsigned probe_mtu(const struct probe *probe);

struct throughput {
    double bytes_per_second;
    double resent; /* as a share of the packets */
};

/* Sends large PINGs without a pause. The probe is good only for closing afterwards. */
tl_status probe_measure(struct probe *probe, int64_t duration, struct throughput *throughput);
