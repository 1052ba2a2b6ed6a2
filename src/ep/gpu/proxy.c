/* A GPU group's proxy thread. It sends the kernels' messages to unmapped peers, and passes those
 * peers' sequence numbers and deaths to the kernels. */
#include "ep/link.h"

#include <sys/prctl.h>

#define SPIN_TIME (200 * MICROSECOND)
#define LONGEST_SLEEP MILLISECOND
#define CHECK_INTERVAL (10 * MILLISECOND)

/* Returns whether anything was sent. */
static bool forward_all(tl_ep *ep, bool *is_needed)
{
    bool worked = *is_needed = false;
    pthread_mutex_lock(&ep->link_lock);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct ep_link *link = ep->links[rank];
        if (link && link->is_connected && !link->remote_buffer) {
            *is_needed = true;
            worked |= link_forward(ep, link);
        }
    }
    pthread_mutex_unlock(&ep->link_lock);
    return worked;
}

/* Polls with backoff, because a kernel cannot wake a thread. It never yields, which on a busy core
 * would leave messages waiting for a whole time slice. */
void ep_run_proxy(tl_ep *ep, const atomic_bool *is_stopping)
{
    prctl(PR_SET_TIMERSLACK, (unsigned long)MICROSECOND); /* the default slack is 50 us */
    for (int64_t last_active = 0, last_check = 0; !*is_stopping;) {
        bool is_needed, worked = forward_all(ep, &is_needed);
        int64_t now = clock_now(), idle_time = worked ? 0 : now - last_active;
        int64_t sleep_time = idle_time < SPIN_TIME ? 0 : MIN(idle_time / 16, LONGEST_SLEEP);
        if (ep_poll_notifications(ep, is_needed ? sleep_time : CHECK_INTERVAL) || worked)
            last_active = clock_now();
        else if (!sleep_time)
            cpu_relax();
        if (now - last_check >= CHECK_INTERVAL) {
            ep_check_links(ep);
            ep_log_losses(ep);
            last_check = now;
        }
    }
}
