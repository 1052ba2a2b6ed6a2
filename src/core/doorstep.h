/* A socket before it becomes a lane. With `encrypt`, TLS comes first, so the token is never seen.
 * Each call gives TL_PENDING until an event on the socket lets it go on. */
#pragma once

#include "core/lane.h"

struct doorstep {
    struct watch watch;
    const tl_transport *transport;
    tl_tls_link *tls;
    bool is_connected, is_secured;
    size_t received;
    uint8_t bytes[HELLO_SIZE];
};

/* Only its transport and its watch's socket and function are set. The watch is started here, for
 * input and for room. */
tl_status doorstep_open(struct doorstep *doorstep, tl_agent *agent, bool dialled);

/* Errors: TL_ERR_UNREACHABLE, and TL_ERR_DENIED for a different secret. */

/* A new socket has room for all of it. It also reports how connecting went. */
tl_status doorstep_send(struct doorstep *doorstep, tl_agent *agent, const void *bytes, size_t size);
/* Until `bytes` holds that many. */
tl_status doorstep_receive(struct doorstep *doorstep, tl_agent *agent, size_t size);

/* Stops the watch. Once a lane has taken the link, call doorstep_disown(). */
struct lane_link doorstep_link(struct doorstep *doorstep, unsigned number);
void doorstep_disown(struct doorstep *doorstep);

/* Closing twice does nothing. */
void doorstep_close(struct doorstep *doorstep, tl_agent *agent);
