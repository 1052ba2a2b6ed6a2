/* One connection between a caller and a listener, plain or under TLS. No call blocks. */
#pragma once

#include "agent/service.h"

struct channel {
    int fd;        /* from FD_OPEN, or -1 */
    short awaited; /* what to poll for after TL_PENDING */
    const tl_tls *tls;
    tl_tls_link *link; /* NULL while plain */
};

/* These three give TL_PENDING until they are done. Errors: TL_ERR_DISCONNECTED, TL_ERR_PROTOCOL. */

/* Puts all that follows under TLS. Errors: TL_ERR_DENIED. */
tl_status channel_secure(struct channel *channel, const struct secret *secret, bool dialled);
tl_status channel_send(struct channel *channel, tl_vector *from);
tl_status channel_receive(struct channel *channel, tl_vector *into);

void channel_close(struct channel *channel);
