#include "core/metrics.h"

void metrics_note_transfer(tl_agent *agent, const tl_transfer *transfer)
{
    (void)agent, (void)transfer;
}

void metrics_note_served(tl_agent *agent, const char *peer, const char *transport, bool is_write,
                         uint64_t bytes, bool was_refused)
{
    (void)agent, (void)peer, (void)transport, (void)is_write, (void)bytes, (void)was_refused;
}

void metrics_note_fallback(tl_agent *agent, const char *peer, enum fallback fallback)
{
    (void)agent, (void)peer, (void)fallback;
}
