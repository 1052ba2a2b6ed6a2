#include "doctor/survey.h"

#include "net/session.h"
#include "platform/fd.h"

#define MAX_THREADS 128 /* half of the handshakes that an agent keeps pending */

struct work {
    struct survey *survey;
    const struct contact *contact;
    atomic_size_t next;
};

const struct contact *contact_of(tl_peer *peer)
{
    return &session_of(peer->endpoint)->contact;
}

tl_status routes_to(tl_peer *peer, tl_distance distance, tl_route **routes, size_t *count)
{
    const struct contact *contact = contact_of(peer);
    size_t tcp = 0;
    while (known_transports[tcp] != &tcp_transport)
        tcp++;
    tl_remote remote = {contact->identity.incarnation, distance, contact->addresses[tcp].bytes,
                        contact->addresses[tcp].size};
    *routes = NULL;
    if (!remote.address_size)
        return FAIL(TL_ERR_UNSUPPORTED, "the peer does not offer TCP");
    return tcp_transport.find_routes(&session_of(peer->endpoint)->net->site, &remote, routes,
                                     count);
}

static void *shake_hands(void *argument)
{
    struct work *work = argument;
    for (size_t index; (index = work->next++) < work->survey->count;) {
        struct surveyed *address = &work->survey->at[index];
        if ((address->status = probe_open_agent(&address->probe, work->contact)))
            snprintf(address->reason, sizeof address->reason, "%s", tl_last_error());
        probe_close(&address->probe);
    }
    return NULL;
}

tl_status survey_run(struct survey *survey, const struct doctor *doctor, tl_peer *peer,
                     tl_distance distance)
{
    tl_route *routes;
    size_t count = 0;
    *survey = (struct survey){0};
    tl_status status = routes_to(peer, distance, &routes, &count);
    if (!status && !(survey->at = calloc(count, sizeof *survey->at)))
        status = FAIL_NO_MEMORY("addresses");
    /* TLS's hello can fill a large packet, and a wrong MTU would then pass for a silent address. */
    for (; !status && survey->count < count; survey->count++)
        survey->at[survey->count].probe = (struct probe){
            routes[survey->count], &doctor->options.secret, doctor->timeout, LEAST_MTU};
    free(routes);

    struct work work = {survey, contact_of(peer)};
    pthread_t threads[MAX_THREADS];
    size_t started = 0, wanted = MIN(survey->count, MIN(MAX_THREADS, fd_limit() / 4));
    while (started + 1 < wanted && !pthread_create(&threads[started], NULL, shake_hands, &work))
        started++;
    shake_hands(&work);
    while (started)
        pthread_join(threads[--started], NULL);
    for (size_t i = 0; i < survey->count; i++)
        survey->working += !survey->at[i].status;
    return status;
}
