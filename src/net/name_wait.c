#include "net/name_wait.h"

#define PAUSE (200 * MILLISECOND)

bool name_wait_goes_on(struct name_wait *wait, tl_status *status)
{
    if (*status != TL_ERR_UNREACHABLE)
        return false;
    int64_t timeout = wait->context->options.stall_timeout;
    if (!wait->give_up_at) {
        wait->give_up_at = clock_after(clock_now(), timeout);
        log_write(&wait->context->log, LOG_WARN, "%s; trying again for up to %g s", tl_last_error(),
                  clock_seconds(timeout));
    }
    int64_t left = wait->give_up_at - clock_now();
    if (left <= 0) {
        *status = FAIL(TL_ERR_INVALID, "%s, even after %g s (`stall_timeout`)", tl_last_error(),
                       clock_seconds(timeout));
        return false;
    }
    struct timespec pause = clock_timespec(MIN(left, PAUSE));
    nanosleep(&pause, NULL);
    return true;
}
