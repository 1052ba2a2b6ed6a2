/* Reaching a peer's listener, and getting its metadata. */
#include "doctor/peer.h"
#include "transport/tcp/ports.h"

#define MOST_TRIED 8
#define RETRY_PAUSE (50 * MILLISECOND)
#define START_LISTENER \
    "have the peer call listen(), or run `towline doctor --listen PORT` on its host"

static struct probe probe_for(const struct visit *visit)
{
    return (struct probe){visit->listener, &visit->doctor->options.secret, visit->doctor->timeout};
}

static void explain_absence(const struct visit *visit, tl_status status, int error)
{
    struct doctor *doctor = visit->doctor;
    char text[ADDRESS_TEXT_SIZE];
    add_finding(doctor, "listener", FAILED, "%s: %s", route_format(&visit->listener, text),
                tl_last_error());
    if (error == ECONNREFUSED)
        add_remedy(doctor, FAILED,
                   "nothing listens at %s, or a firewall rejects it; " START_LISTENER, text);
    else if (error == ENETUNREACH)
        add_remedy(doctor, FAILED,
                   "this host has no route to %s; give another of the peer's addresses", text);
    else if (error)
        add_remedy(doctor, FAILED,
                   "check the address %s, and open that TCP port in the firewall or network policy",
                   text);
    else if (status == TL_ERR_PROTOCOL)
        add_remedy(doctor, FAILED, "%s", tl_last_error());
    else
        add_remedy(
            doctor, FAILED,
            "%s is frozen, or is not a listener (an agent's `tcp_port` is none); " START_LISTENER,
            text);
}

/* Of several failures, the one that got furthest is the one to explain. */
static bool greet_any(struct visit *visit, const struct address_list *addresses,
                      struct greeting *greeting)
{
    tl_status best = TL_OK;
    int best_error = 0;
    char reason[TL_MAX_MESSAGE + 1] = "";
    for (size_t i = 0; i < MIN(addresses->count, MOST_TRIED); i++) {
        struct probe probe = probe_for(visit);
        probe.route = route_to(&addresses->at[i]);
        tl_status status = probe_open_listener(&probe, greeting);
        probe_close(&probe);
        if (best && status && (!best_error || (probe.error && best_error != ENETUNREACH)))
            continue;
        visit->listener = probe.route;
        if (!status)
            return true;
        best = status;
        best_error = probe.error;
        snprintf(reason, sizeof reason, "%s", tl_last_error());
    }
    explain_absence(visit, FAIL(best, "%s", reason), best_error);
    return false;
}

static bool greet(struct visit *visit, struct greeting *greeting)
{
    struct address_list addresses = {0};
    tl_status status = ports_resolve(visit->address, &addresses);
    if (status) {
        add_finding(visit->doctor, "listener", FAILED, "%s", tl_last_error());
        add_remedy(visit->doctor, FAILED,
                   "give --peer the host and port at which the peer listens: %s", tl_last_error());
    }
    bool has_greeted = !status && greet_any(visit, &addresses, greeting);
    free(addresses.at);
    return has_greeted;
}

tl_status visit_load(const struct visit *visit, tl_agent *agent, tl_peer **peer)
{
    char text[ADDRESS_TEXT_SIZE];
    if (visit->metadata)
        return tl_peer_add(agent, visit->metadata, visit->metadata_size, peer);
    return tl_peer_fetch(agent, route_format(&visit->listener, text),
                         &(tl_patience){visit->doctor->timeout}, peer);
}

/* Metadata fills large packets, so a wrong MTU may stop it. The tests of the addresses then find
 * the MTU that fits. The thread's last error stays if this fails too. */
static bool fetch_in_small_packets(struct visit *visit)
{
    char reason[TL_MAX_MESSAGE + 1];
    snprintf(reason, sizeof reason, "%s", tl_last_error());
    struct probe probe = probe_for(visit);
    probe.mtu = LEAST_MTU;
    bool has_loaded = !probe_open_listener(&probe, &(struct greeting){0}) &&
                      !probe_fetch(&probe, &visit->metadata, &visit->metadata_size) &&
                      !visit_load(visit, visit->agent, &visit->peer);
    probe_close(&probe);
    error_set("%s", reason);
    return has_loaded;
}

static void explain_refusal(struct doctor *doctor, bool peer_has_secret)
{
    bool has_secret = doctor->options.secret.key;
    if (has_secret && peer_has_secret) {
        add_finding(doctor, "secret", FAILED, "the two ends have different secrets");
        add_remedy(doctor, FAILED, SECRET_REMEDY);
    } else if (has_secret || peer_has_secret) {
        add_finding(doctor, "secret", FAILED, "only %s has one",
                    has_secret ? "this host" : "the peer");
        add_remedy(doctor, FAILED, "set TOWLINE_SECRET %s",
                   has_secret ? "on the peer, to this host's value" : "here, to the peer's value");
    } else {
        add_finding(doctor, "secret", FAILED,
                    "neither end has one, so only the listener's own user in its own network "
                    "namespace is trusted");
        add_remedy(doctor, FAILED, SECRET_REMEDY "; `openssl rand -hex 32` makes one");
    }
}

bool visit_listener(struct visit *visit)
{
    struct doctor *doctor = visit->doctor;
    struct greeting greeting = {0};
    char text[ADDRESS_TEXT_SIZE];
    if (!greet(visit, &greeting))
        return false;
    add_finding(doctor, "listener", OK, "%s answers", route_format(&visit->listener, text));
    tl_status status = visit_load(visit, visit->agent, &visit->peer);
    if (status == TL_ERR_DENIED) {
        explain_refusal(doctor, greeting.has_secret);
        return false;
    }
    bool is_secured = doctor->options.secret.key;
    if (status && !(status == TL_ERR_UNREACHABLE && is_secured && fetch_in_small_packets(visit))) {
        add_finding(doctor, "metadata", FAILED, "%s", tl_last_error());
        add_remedy(doctor, FAILED, "%s%s",
                   status == TL_ERR_UNREACHABLE
                       ? "see whether the peer is frozen, or raise --timeout: "
                       : "",
                   tl_last_error());
        return false;
    }
    add_finding(doctor, "secret", is_secured ? OK : OFF, "%s",
                is_secured ? "both ends have the same"
                           : "none is needed within one network namespace");
    add_finding(doctor, "metadata", status ? WARNING : OK, "of '%s'%s", tl_peer_name(visit->peer),
                status ? "; it came only when the doctor asked for small packets" : "");
    return true;
}
