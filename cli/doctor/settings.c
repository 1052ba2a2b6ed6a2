/* Checks of the environment's settings, which live agents on this host may be using too. */
#include "agent/options.h"
#include "agent/variables.h"
#include "doctor/survey.h"
#include "doctor/ucx_variables.h"
#include "platform/text.h"
#include "transfer/trace_file.h"

#include <errno.h>
#include <stdio.h>
#include <towline/metrics.h>
#include <unistd.h>

#define LISTED_ADDRESSES 8

/* Each is reported once and removed, or every agent of the doctor's would warn of it again. */
static void check_unknown_variables(struct doctor *doctor)
{
    for (char **entry = environ; *entry;) {
        struct unknown_variable unknown;
        if (!variable_is_unknown(*entry, &unknown)) {
            entry++;
            continue;
        }
        add_finding(doctor, "variable", WARNING, "%s", unknown.warning);
        add_remedy(doctor, WARNING, "rename or unset a variable here: %s", unknown.warning);
        for (char **later = entry; *later; later++)
            *later = later[1];
    }
}

void check_variables(struct doctor *doctor)
{
    char applied[TL_MAX_MESSAGE + 1] = "";
    check_unknown_variables(doctor);
    apply_ucx_variables(applied, sizeof applied);
    bool is_cut_off =
        strstr(applied, "INTERFACES") && text_matches(getenv("TOWLINE_INTERFACES"), "lo");
    if (*applied)
        add_finding(doctor, "UCX_*", is_cut_off ? WARNING : OK, "taken as under `nixl`: %s",
                    applied);
    if ((doctor->can_start = !options_load(&doctor->options, NULL, 0)))
        return;
    add_finding(doctor, "agent", FAILED, "%s", tl_last_error());
    add_remedy(doctor, FAILED, "correct a setting here: %s", tl_last_error());
}

void drop_shared_settings(void)
{
    static const char *const names[] = {"TOWLINE_TCP_PORT", "TOWLINE_ADVERTISE", "TOWLINE_METRICS",
                                        "TOWLINE_TRACE"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unsetenv(names[i]);
}

static bool port_was_taken(tl_status status)
{
    return status == TL_ERR_SYSTEM && strstr(tl_last_error(), strerror(EADDRINUSE));
}

/* An empty `port` or `metrics` takes the environment's. */
static tl_status start(const struct doctor *doctor, const char *name, const char *port,
                       const char *metrics, tl_agent **agent)
{
    char timeout[32]; /* for a name in `advertise` to resolve */
    snprintf(timeout, sizeof timeout, "%ldms", (long)(doctor->timeout / MILLISECOND));
    const tl_option options[] = {
        {"tcp_port", port}, {"metrics", metrics}, {"trace", "off"}, {"stall_timeout", timeout}};
    return tl_agent_create(name, options, COUNT_OF(options), agent);
}

tl_agent *start_at_port(struct doctor *doctor, bool *is_displaced)
{
    tl_agent *agent = NULL;
    tl_status status = start(doctor, DOCTOR_NAME, "", "off", &agent);
    if ((*is_displaced = port_was_taken(status))) {
        add_finding(doctor, "tcp_port", WARNING,
                    "%s is taken, perhaps by live agents, so the doctor uses another port; a "
                    "further agent needs a wider range in TOWLINE_TCP_PORT",
                    getenv("TOWLINE_TCP_PORT"));
        status = start(doctor, DISPLACED_DOCTOR_NAME, "0", "off", &agent);
    }
    if (status)
        add_finding(doctor, "agent", FAILED, "%s", tl_last_error());
    return agent;
}

static void check_advertise(struct doctor *doctor, tl_agent *agent, bool is_displaced)
{
    struct survey survey;
    if (survey_run(&survey, doctor, tl_agent_self(agent), TL_OTHER_HOST))
        add_finding(doctor, "advertise", OFF,
                    "it has no effect, since `transports` leaves TCP out");
    for (size_t i = 0; is_displaced && i < survey.count; i++)
        survey.working += survey.at[i].status == TL_ERR_STALE;
    for (size_t i = 0; i < MIN(survey.count, LISTED_ADDRESSES); i++) {
        const struct surveyed *address = &survey.at[i];
        const union ip_address *ip = route_address(&address->probe.route);
        char text[ADDRESS_TEXT_SIZE];
        route_format(&address->probe.route, text);
        if (!address->status && address_is_loopback(ip))
            add_finding(doctor, "advertise", WARNING, "%s leads here, but from no other host",
                        text);
        else if (!address->status)
            add_finding(doctor, "advertise", OK, "%s leads to the doctor's agent", text);
        else if (address->status == TL_ERR_STALE && is_displaced)
            add_finding(doctor, "advertise", OK,
                        "%s leads to an agent, presumably the one that has `tcp_port`", text);
        else
            add_finding(doctor, "advertise", survey.working ? WARNING : FAILED,
                        "%s: %s; correct TOWLINE_ADVERTISE or TOWLINE_TCP_PORT. Behind a NAT that "
                        "does not loop back, test with --listen",
                        text, address->reason);
    }
    free(survey.at);
}

static void check_metrics(struct doctor *doctor)
{
    tl_agent *agent = NULL;
    uint16_t port = 0;
    tl_status status = start(doctor, DOCTOR_NAME, "0", "", &agent) ?: tl_metrics_port(agent, &port);
    if (port_was_taken(status))
        add_finding(doctor, "metrics", WARNING,
                    "%s is taken, perhaps by live agents; a further agent needs a wider range in "
                    "TOWLINE_METRICS",
                    doctor->options.metrics);
    else if (status)
        add_finding(doctor, "metrics", FAILED, "%s", tl_last_error());
    else if (port)
        add_finding(doctor, "metrics", OK, "can be served on port %u", port);
    tl_agent_release(agent);
}

static void check_trace(struct doctor *doctor)
{
    char *path;
    if (trace_file_path(doctor->options.trace, &path) || (path && trace_file_check(path)))
        add_finding(doctor, "trace", FAILED, "%s", tl_last_error());
    else if (path)
        add_finding(doctor, "trace", OK, "can be written to %s", path);
    free(path);
}

void check_shared_settings(struct doctor *doctor)
{
    bool is_displaced;
    tl_agent *agent = start_at_port(doctor, &is_displaced);
    if (agent && doctor->options.tcp_port.first && !is_displaced)
        add_finding(doctor, "tcp_port", OK, "%s has a free port", getenv("TOWLINE_TCP_PORT"));
    if (agent && doctor->options.advertise)
        check_advertise(doctor, agent, is_displaced);
    tl_agent_release(agent);
    if (agent && doctor->options.metrics)
        check_metrics(doctor);
    check_trace(doctor);
    doctor->can_start = agent;
}
