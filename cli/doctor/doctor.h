/* `towline doctor`: checks, each of which adds findings to a report. */
#pragma once

#include "loop/options.h"
#include "platform/util.h"

#include <jansson.h>

/* The name of every agent of a doctor, and so what a peer's log and metrics show. */
#define DOCTOR_NAME "towline-doctor"
/* In its place, for a listening doctor whose `tcp_port` was taken. */
#define DISPLACED_DOCTOR_NAME DOCTOR_NAME "-on-a-spare-port"

/* A listening doctor's only region. No other region of a peer is ever written. */
#define SCRATCH_NAME "towline-doctor-scratch"
#define SCRATCH_SIZE (64 * MIB)
#define SCRATCH_SEED 1

enum state {
    OK,
    OFF,     /* not available */
    WARNING, /* may get in the way */
    FAILED   /* should work, and does not */
};

struct doctor {
    struct options options; /* as the environment gave them */
    int64_t timeout;        /* for each answer */
    bool can_start;         /* an agent, with these settings */
    bool as_json;
    json_t *findings;
    enum state worst;
    enum state remedied; /* the state of the finding that `remedy` is for */
    char remedy[2 * TL_MAX_MESSAGE];
};

/* ---- findings.c ---- */

/* Prints the finding at once, unless the report is JSON. */
PRINTF_LIKE(4)
void add_finding(struct doctor *doctor, const char *name, enum state state, const char *format,
                 ...);
/* Says what to change for a finding in that state. Causes are checked before their effects, so the
 * first remedy for the worst state is kept. */
PRINTF_LIKE(3) void add_remedy(struct doctor *doctor, enum state state, const char *format, ...);
/* Ends the report, and returns the exit status. */
int finish_report(struct doctor *doctor, bool with_verdict);

/* ---- settings.c ---- */

/* Reads the options, and sets `can_start`. */
void check_variables(struct doctor *doctor);
/* Checks the settings that a live agent may be using: ports, `advertise` and the trace. */
void check_shared_settings(struct doctor *doctor);
/* Keeps those settings from the agents that this process and its children make from now on. */
void drop_shared_settings(void);
/* Makes an agent at `tcp_port`, or at a spare port if that is taken. NULL after a finding. */
tl_agent *start_at_port(struct doctor *doctor, bool *is_displaced);

/* ---- machine.c ---- */

void check_machine(struct doctor *doctor);

/* ---- peer.c ---- */

void check_peer(struct doctor *doctor, const char *address);

/* ---- listen.c ---- */

/* Serves other doctors until a signal comes, and returns the exit status. */
int serve_doctors(struct doctor *doctor, const char *address);
