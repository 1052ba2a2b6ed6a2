/* Dials the addresses of a listener side by side, until one greets as a listener does. */
#pragma once

#include "discovery/listener/messages.h"
#include "platform/stagger.h"

#include <poll.h>

struct race {
    const struct address_list *addresses;
    int64_t greeting_time; /* for a port that has taken the connection */

    /* The rest begins zeroed. */
    size_t next_address;
    int64_t start_at; /* the earliest for the next address */
    size_t count;
    struct pollfd sockets[MAX_CANDIDATES]; /* POLLOUT while connecting, and then POLLIN */
    struct entrant {
        size_t address;
        int64_t started_at;
        size_t received;
        uint8_t greeting[GREETING_SIZE];
    } entrants[MAX_CANDIDATES];
    tl_status verdict; /* on a port that is open but no listener's; it stands if all others fail */
    char reason[TL_MAX_MESSAGE + 1]; /* for the verdict */
    char tried[TL_MAX_MESSAGE + 1];
};

/* Gives the winner's socket and greeting, or TL_PENDING at the time `until`. Errors:
 * TL_ERR_DISCONNECTED if another race may go better, TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
tl_status race_run(struct race *race, int64_t until, int *socket, struct greeting *greeting);

/* Closes the sockets that still wait, and returns the error of a race that ends here. */
tl_status race_abandon(struct race *race);
/* Closes the sockets that still wait, and leaves the thread's last error alone. */
void race_close(struct race *race);
