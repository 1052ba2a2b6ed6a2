/* Testing each of a peer's TCP addresses, and working out why none leads to it. */
#include "doctor/peer.h"
#include "net/paths.h"
#include "platform/text.h"
#include "wire/frames.h"

#define MOST_LISTED 8 /* of the addresses that do not work */
#define STREAM_TIME (200 * MILLISECOND)
#define STREAM_ROUND_TRIPS 24 /* at least, for TCP's window to open */
#define LEAST_LOSS_WAIT (50 * MILLISECOND)
#define NOTABLE_LOSS 0.005

struct measurement {
    int64_t round_trip;
    unsigned mtu;         /* as the two kernels believe */
    unsigned working_mtu; /* less, if larger packets vanish */
    struct throughput throughput;
};

/* ---- An address that answers ---- */

static tl_status ping(void *probe)
{
    return probe_ping(probe, 0);
}

/* Whether packets of `*mtu` bytes pass both ways; 0 stands for the kernel's choice, and gets it. A
 * wait counts only if the peer answers on `control` within it, so a busy peer is not taken for a
 * lost packet. */
static tl_status try_mtu(struct probe *control, const struct contact *contact, unsigned *mtu,
                         int64_t wait, bool *passes)
{
    struct probe probe = {control->route, control->secret, control->timeout, *mtu};
    tl_status status = probe_open_agent(&probe, contact);
    if (!status) {
        probe.timeout = wait;
        status = probe_ping(&probe, *mtu ? MIN(2 * (size_t)*mtu, PROBE_SIZE) : PROBE_SIZE);
    }
    tl_status of_control = status == TL_ERR_STALLED ? ping(control) ?: ping(control) : TL_OK;
    if (status == TL_ERR_STALLED && probe.unread && !of_control)
        status = probe_await_answer(&probe);
    *passes = !status;
    *mtu = *mtu ?: probe_mtu(&probe);
    probe_close(&probe);
    return status == TL_ERR_STALLED ? of_control : status;
}

static tl_status find_mtu(struct probe *control, const struct contact *contact,
                          struct measurement *found)
{
    int64_t short_wait = LEAST_LOSS_WAIT + 4 * found->round_trip;
    bool passes;
    /* The first wait outlasts the resending of a packet that was lost by chance. */
    tl_status status =
        try_mtu(control, contact, &found->mtu, MAX(control->timeout / 4, short_wait), &passes);
    unsigned low = passes ? found->mtu : LEAST_MTU, high = MIN(found->mtu, PROBE_SIZE);
    while (!status && low < high) {
        unsigned middle = high - (high - low) / 2;
        status = try_mtu(control, contact, &middle, short_wait, &passes);
        low = passes ? middle : low;
        high = passes ? high : middle - 1;
    }
    found->working_mtu = low == PROBE_SIZE ? found->mtu : low;
    return status;
}

static tl_status measure(struct probe small, const struct contact *contact,
                         struct measurement *found)
{
    struct probe full = {small.route, small.secret, small.timeout};
    tl_status status = probe_open_agent(&small, contact) ?: time_round_trips(ping, &small, &found->round_trip) ?: find_mtu(&small, contact, found);
    probe_close(&small);
    if (status || found->working_mtu < found->mtu)
        return status;
    status = probe_open_agent(&full, contact)
                 ?: probe_measure(&full, MAX(STREAM_TIME, STREAM_ROUND_TRIPS * found->round_trip),
                                  &found->throughput);
    probe_close(&full);
    return status;
}

static bool is_sound(const struct surveyed *address, const struct measurement *found)
{
    return !address->status && found->working_mtu == found->mtu;
}

/* `if_lost` is the state for a path that drops large packets. */
static void report_measured(struct doctor *doctor, const tl_route *route,
                            const struct measurement *found, enum state if_lost)
{
    char text[ADDRESS_TEXT_SIZE], time[FIGURE_SIZE], rate[FIGURE_SIZE], loss[64] = "";
    route_format(route, text);
    if (found->working_mtu < found->mtu) {
        add_finding(doctor, "address", if_lost,
                    "%s: packets over %u bytes vanish, while the two hosts send up to %u", text,
                    found->working_mtu, found->mtu);
        add_remedy(doctor, if_lost,
                   "set the MTU to %u on both hosts' interfaces for %s, or raise it to %u on the "
                   "switches and tunnels between them",
                   found->working_mtu, text, found->mtu);
        return;
    }
    if (found->throughput.resent >= NOTABLE_LOSS)
        text_append(loss, sizeof loss, ", which resent %.1f%% of its packets",
                    100 * found->throughput.resent);
    add_finding(doctor, "address", OK, "%s: path MTU %u, round trip %s, %s on one stream%s", text,
                found->mtu, format_time(found->round_trip, time),
                format_rate(found->throughput.bytes_per_second, rate), loss);
}

/* ---- No address answers ---- */

static tl_distance distance_to_peer(const struct visit *visit)
{
    return place_distance(agent_contact(visit->agent)->place, contact_of(visit->peer)->place);
}

static bool is_same_host(const tl_route *route, const tl_route *other)
{
    union ip_address a = *route_address(route), b = *route_address(other);
    address_set_port(&a, address_port(&b));
    return route->address_size == other->address_size && !memcmp(&a, &b, route->address_size);
}

/* Without `advertise`, an agent gives those in its own namespace only loopback, and others never.
 */
static bool is_advertised(const struct visit *visit, const tl_route *route)
{
    tl_route *near;
    size_t count = 0;
    bool is_for_all = !routes_to(visit->peer, TL_SAME_NETWORK, &near, &count) &&
                      !address_is_loopback(route_address(near));
    free(near);
    return is_for_all || (distance_to_peer(visit) != TL_SAME_NETWORK &&
                          address_is_loopback(route_address(route)));
}

/* The peer has not published that address, so the token is withheld. Only the peer itself gets as
 * far as refusing a wrong one. */
static bool answers_at(const struct visit *visit, struct probe probe)
{
    struct contact contact = *contact_of(visit->peer);
    memset(contact.identity.client_token, 0, TOKEN_SIZE);
    bool is_there = probe_open_agent(&probe, &contact) == TL_ERR_METADATA;
    probe_close(&probe);
    return is_there;
}

static void explain_isolation(const struct visit *visit, const struct survey *survey)
{
    struct doctor *doctor = visit->doctor;
    enum state state = visit->if_lost;
    /* The listener's host is known to be in reach, so a failure there tells most. */
    const struct surveyed *best = survey->at;
    for (const struct surveyed *at = survey->at; at < survey->at + survey->count; at++)
        best = is_same_host(&at->probe.route, &visit->listener) ? at : best;
    const tl_route *route = &best->probe.route;
    bool is_known_host = is_same_host(route, &visit->listener),
         was_advertised = is_advertised(visit, route);

    char text[ADDRESS_TEXT_SIZE], guessed[ADDRESS_TEXT_SIZE];
    union ip_address guess = *route_address(&visit->listener);
    unsigned port = address_port(route_address(route));
    address_set_port(&guess, (uint16_t)port);
    struct probe at_guess = {route_to(&guess), best->probe.secret, best->probe.timeout, LEAST_MTU};
    route_format(route, text);
    route_format(&at_guess.route, guessed);
    *strrchr(guessed, ':') = '\0';

    if (!strcmp(tl_peer_name(visit->peer), DISPLACED_DOCTOR_NAME))
        add_remedy(doctor, state,
                   "the other doctor found TOWLINE_TCP_PORT taken, and its spare port is closed; "
                   "widen that range, or test a live agent's listener");
    else if (best->status == TL_ERR_LIMIT)
        add_remedy(doctor, state,
                   "raise `ulimit -n` on the peer, which has no room for another connection");
    else if (is_known_host && !was_advertised && !best->probe.error &&
             best->status != TL_ERR_STALLED)
        add_remedy(doctor, state,
                   "run the same version of Towline at both ends, with no proxy between them: %s "
                   "takes the connection and refuses the handshake",
                   text);
    else if (!is_known_host && answers_at(visit, at_guess))
        add_remedy(doctor, state,
                   "set TOWLINE_ADVERTISE=%s on the peer, which answers there but publishes %s",
                   guessed, text);
    else if (was_advertised && is_known_host && best->probe.error == ETIMEDOUT)
        add_remedy(doctor, state,
                   "open TCP port %u of %s in the firewall or network policy, or correct that port "
                   "in TOWLINE_ADVERTISE on the peer",
                   port, guessed);
    else if (was_advertised)
        add_remedy(doctor, state,
                   "correct TOWLINE_ADVERTISE on the peer, or forward %s to its TOWLINE_TCP_PORT",
                   text);
    else if (!is_known_host)
        add_remedy(doctor, state,
                   "the peer does not publish %s; add it to TOWLINE_INTERFACES there, or behind "
                   "NAT, forward port %u and set TOWLINE_ADVERTISE",
                   guessed, port);
    else if (best->probe.error)
        add_remedy(doctor, state,
                   "open TCP port %u of %s in the firewall or network policy, or set "
                   "TOWLINE_TCP_PORT on the peer to ports that are open",
                   port, guessed);
    else
        add_remedy(doctor, state,
                   "let connections to %s bypass the proxy or service mesh that seems to take them",
                   text);
}

/* ---- Each address ---- */

/* Whether the route would be a further path: no working one leaves by its interface. */
static bool would_add_path(const struct survey *survey, const tl_route *route)
{
    for (const struct surveyed *at = survey->at; at < survey->at + survey->count; at++) {
        if (!at->status && !strcmp(at->probe.route.interface, route->interface))
            return false;
    }
    return *route->interface;
}

static void report_unreachable(const struct visit *visit, const struct survey *survey)
{
    /* Most hosts have addresses that lead nowhere, such as a container bridge's. */
    enum state if_lost = survey->working ? OFF : visit->if_lost;
    size_t count = 0;
    for (const struct surveyed *at = survey->at; at < survey->at + survey->count; at++) {
        const tl_route *route = &at->probe.route;
        char text[ADDRESS_TEXT_SIZE];
        if (!at->status || count++ >= MOST_LISTED)
            continue;
        bool costs_path = survey->working && would_add_path(survey, route);
        add_finding(visit->doctor, "address", costs_path ? WARNING : if_lost, "%s: %s",
                    route_format(route, text), at->reason);
        if (costs_path)
            add_remedy(visit->doctor, WARNING,
                       "let TCP through from %s here to %s, or leave that interface out of "
                       "TOWLINE_INTERFACES",
                       route->interface, text);
    }
    if (count > MOST_LISTED)
        add_finding(visit->doctor, "address", if_lost, "%zu more do not lead to the peer",
                    count - MOST_LISTED);
}

/* Measures as many addresses as a link would use. True if one is sound. */
static bool check_answering(const struct visit *visit, struct survey *survey)
{
    struct measurement found[MAX_PATHS] = {0};
    const struct surveyed *measured[MAX_PATHS];
    size_t count = 0;
    bool has_sound = false;
    for (struct surveyed *at = survey->at; at < survey->at + survey->count && count < MAX_PATHS;
         at++) {
        if (at->status)
            continue;
        found[count] = (struct measurement){0};
        if ((at->status = measure(at->probe, contact_of(visit->peer), &found[count]))) {
            snprintf(at->reason, sizeof at->reason, "after its handshake, %s", tl_last_error());
            survey->working--;
            continue;
        }
        has_sound |= is_sound(at, &found[count]);
        measured[count++] = at;
    }
    for (size_t i = 0; i < count; i++)
        report_measured(visit->doctor, &measured[i]->probe.route, &found[i],
                        has_sound ? WARNING : visit->if_lost);
    if (survey->working > count)
        add_finding(visit->doctor, "address", OK, "%zu more lead to the peer",
                    survey->working - count);
    return has_sound;
}

bool visit_addresses(struct visit *visit)
{
    struct doctor *doctor = visit->doctor;
    struct survey survey;
    tl_status status = survey_run(&survey, doctor, visit->peer, distance_to_peer(visit));
    if (status) {
        enum state state = visit->if_lost == FAILED ? FAILED : OFF;
        add_finding(doctor, "address", state, "%s", tl_last_error());
        add_remedy(doctor, state, "%s",
                   status == TL_ERR_UNSUPPORTED ? "add tcp to TOWLINE_TRANSPORTS on the peer"
                                                : tl_last_error());
        return false;
    }
    bool has_sound = check_answering(visit, &survey);
    report_unreachable(visit, &survey);
    if (!survey.working)
        explain_isolation(visit, &survey);
    free(survey.at);
    return has_sound;
}
