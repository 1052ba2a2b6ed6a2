#include "doctor/peer.h"

/* Whether the doctor's agent has that transport or RDMA library. */
static bool has_transport(const struct visit *visit, const char *name)
{
    tl_transport_info info;
    for (size_t i = 0; !tl_agent_transport(visit->agent, i, &info, sizeof info); i++) {
        if (!strcmp(info.name, name))
            return info.listening;
    }
    return false;
}

static bool check_encryption(struct visit *visit)
{
    struct doctor *doctor = visit->doctor;
    bool is_on = doctor->options.encrypt;
    if (is_on == contact_of(visit->peer)->encrypts) {
        add_finding(doctor, "encrypt", is_on ? OK : OFF, "%s at both ends", is_on ? "on" : "off");
        return true;
    }
    add_finding(doctor, "encrypt", visit->if_lost, "on %s, so TCP is refused",
                is_on ? "here and off at the peer" : "at the peer and off here");
    add_remedy(doctor, visit->if_lost, "set TOWLINE_ENCRYPT=on %s too",
               is_on ? "on the peer" : "here");
    return false;
}

static void check_rdma(struct visit *visit)
{
    bool is_strict = visit->doctor->options.rdma.is_strict;
    for (size_t i = 0; i < RDMA_LIBRARIES; i++) {
        if (!has_transport(visit, rdma_names[i]))
            continue;
        enum state if_lost = is_strict ? visit->if_lost : WARNING;
        if (visit_transport(visit, rdma_names[i], if_lost))
            visit->if_lost = WARNING;
        else
            add_remedy(visit->doctor, if_lost, "get %s working between the hosts: %s",
                       rdma_names[i], tl_last_error());
    }
}

/* RDMA is dialled over TCP, so both need an address that works. */
static void check_network(struct visit *visit)
{
    struct doctor *doctor = visit->doctor;
    if (!has_transport(visit, "tcp")) {
        add_finding(doctor, "tcp", visit->if_lost == FAILED ? FAILED : OFF,
                    "this host's settings leave it out");
        add_remedy(doctor, visit->if_lost == FAILED ? FAILED : OFF,
                   "add tcp to TOWLINE_TRANSPORTS here");
        return;
    }
    bool agrees = check_encryption(visit);
    if (!visit_addresses(visit) || !agrees)
        return;
    if (!doctor->options.rdma.is_strict && !visit_transport(visit, "tcp", visit->if_lost))
        add_remedy(doctor, visit->if_lost,
                   "look for a proxy or a firewall that cuts busy connections: %s",
                   tl_last_error());
    check_rdma(visit);
}

void check_peer(struct doctor *doctor, const char *address)
{
    struct visit visit = {doctor, address, .if_lost = FAILED};
    setenv("TOWLINE_LOG", "error", false); /* the findings say what the warnings would */
    if (visit_start_agent(&visit, "", &visit.agent)) {
        add_finding(doctor, "agent", FAILED, "%s", tl_last_error());
        add_remedy(doctor, FAILED, "correct a setting here: %s", tl_last_error());
    } else if (visit_listener(&visit)) {
        if (has_transport(&visit, "shm") && visit_transport(&visit, "shm", OFF))
            visit.if_lost = WARNING;
        check_network(&visit);
    }
    tl_peer_release(visit.peer);
    tl_agent_release(visit.agent);
    free(visit.metadata);
}
