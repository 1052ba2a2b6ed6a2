/* Which of an agent's published addresses lead to it. */
#pragma once

#include "doctor/doctor.h"
#include "doctor/probe.h"

struct surveyed {
    struct probe probe; /* closed */
    tl_status status;   /* of probe_open_agent() */
    char reason[128];
};

struct survey {
    struct surveyed *at; /* best first; to free */
    size_t count, working;
};

const struct contact *contact_of(tl_peer *peer);

/* The TCP routes that an agent at `distance` would take to the peer. Free them either way. */
tl_status routes_to(tl_peer *peer, tl_distance distance, tl_route **routes, size_t *count);

/* Shakes hands over each of those routes, side by side. Fails only if there is none. */
tl_status survey_run(struct survey *survey, const struct doctor *doctor, tl_peer *peer,
                     tl_distance distance);
