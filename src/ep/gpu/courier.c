#include "ep/gpu/courier.h"

#include "ep/link.h"

#include <sys/prctl.h>

#define SPIN_TIME (200 * MICROSECOND)
#define LONGEST_NAP MILLISECOND
#define CHECK_INTERVAL (10 * MILLISECOND)

/* Whether it sent anything. */
static bool forward_all(tl_ep *ep, bool *is_needed)
{
    bool worked = *is_needed = false;
    pthread_mutex_lock(&ep->linking);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct link *link = ep->links[rank];
        if (link && link->is_met && !link->their_box) {
            *is_needed = true;
            worked |= link_forward(ep, link);
        }
    }
    pthread_mutex_unlock(&ep->linking);
    return worked;
}

/* A kernel cannot wake it, so it polls, less often the longer nothing has happened. It never
 * yields, which on a busy core would leave messages waiting for a whole time slice. */
static void *run(void *argument)
{
    struct courier *courier = argument;
    tl_ep *ep = courier->ep;
    prctl(PR_SET_TIMERSLACK, (unsigned long)MICROSECOND); /* by default, naps end 50 us late */
    for (int64_t last_active = 0, last_check = 0; !courier->is_stopping;) {
        bool is_needed, worked = forward_all(ep, &is_needed);
        int64_t now = clock_now(), idle_time = worked ? 0 : now - last_active;
        int64_t nap = idle_time < SPIN_TIME ? 0 : MIN(idle_time / 16, LONGEST_NAP);
        if (ep_take_notes(ep, is_needed ? nap : CHECK_INTERVAL) || worked)
            last_active = clock_now();
        else if (!nap)
            cpu_relax();
        if (now - last_check >= CHECK_INTERVAL) {
            ep_check_links(ep);
            ep_log_losses(ep);
            last_check = now;
        }
    }
    return NULL;
}

tl_status courier_start(struct courier *courier, tl_ep *ep)
{
    courier->ep = ep;
    tl_status status = system_start_thread(&courier->thread, &ep->cores, run, courier);
    if (status)
        courier->ep = NULL;
    return status;
}

void courier_stop(struct courier *courier)
{
    courier->is_stopping = true;
    if (courier->ep)
        pthread_join(courier->thread, NULL);
}
