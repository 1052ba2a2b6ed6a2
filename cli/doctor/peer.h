/* `towline doctor --peer`, in the order of its steps. */
#pragma once

#include "doctor/survey.h"

struct visit {
    struct doctor *doctor;
    const char *address;
    tl_route listener; /* of those that `address` stands for, the one that greets */
    void *metadata;    /* NULL unless only small packets could bring it */
    size_t metadata_size;
    tl_agent *agent;
    tl_peer *peer;
    enum state if_lost; /* FAILED, until some transport is known to work */
};

/* ---- peer_listener.c ---- */

/* Finds the listener, and loads its metadata into the visit's agent. */
bool visit_listener(struct visit *visit);
/* Loads the metadata into a further agent. */
tl_status visit_load(const struct visit *visit, tl_agent *agent, tl_peer **peer);

/* ---- peer_addresses.c ---- */

/* Tests each TCP address. True if one carries transfers. */
bool visit_addresses(struct visit *visit);

/* ---- peer_transports.c ---- */

/* Makes an agent that may use only `transports`, and whose links fail after the doctor's timeout.
 */
tl_status visit_start_agent(const struct visit *visit, const char *transports, tl_agent **agent);
/* Times transfers over one transport. The finding is in the state `if_lost` if that fails, and the
 * thread's last error then has the reason. */
bool visit_transport(const struct visit *visit, const char *transport, enum state if_lost);

/* ---- figures.c ---- */

#define FIGURE_SIZE 32

const char *format_time(int64_t time, char text[FIGURE_SIZE]);
const char *format_rate(double bytes_per_second, char text[FIGURE_SIZE]);
/* The median time of several calls, as many as fit in a fraction of a second. */
tl_status time_round_trips(tl_status (*round_trip)(void *argument), void *argument,
                           int64_t *median);
