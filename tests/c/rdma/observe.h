/* What an operator sees of a fallback: the log, the counter and the peer's explanation. */
#pragma once

#include "agent/agent.h"
#include "exec/rdma/link.h"
#include "support/fixture.h"

#include <sys/mman.h>
#include <towline/metrics.h>
#include <unistd.h>

static int log_file = -1, real_stderr = -1;

static inline void capture_log(void)
{
    log_file = memfd_create("log", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    require(log_file >= 0 && dup2(log_file, STDERR_FILENO) >= 0);
}

static inline const char *captured_log(void)
{
    static char text[8192];
    tl_log_flush(TL_FOREVER);
    ssize_t size = pread(log_file, text, sizeof text - 1, 0);
    text[MAX(size, 0)] = '\0';
    return text;
}

static inline int restore(void **state)
{
    if (log_file >= 0) {
        dup2(real_stderr, STDERR_FILENO);
        fputs(captured_log(), stderr);
        close(real_stderr);
        close(log_file);
        log_file = -1;
    }
    unsetenv("TOWLINE_RDMA_LIBRARY_DIR");
    return clean_up(state);
}

static inline uint64_t rdma_fallbacks(void)
{
    tl_fallbacks entries[8];
    size_t count;
    uint64_t total = 0;
    assert_ok(tl_metrics_fallbacks(us.agent, entries, sizeof *entries, COUNT_OF(entries), &count));
    for (size_t i = 0; i < count; i++)
        total += strcmp(entries[i].kind, "rdma") == 0 ? entries[i].count : 0;
    return total;
}

static inline void assert_uses(const char *transport, const char *because)
{
    assert_string_equal(assert_works(&us, peer), transport);
    assert_contains(peer_info(peer).explanation, because);
}

static inline bool all_is_pinned(void *rdma)
{
    const struct mr *mr = ((struct rdma *)rdma)->mrs;
    while (mr && mr->state != MR_PINNING)
        mr = mr->hh.next;
    return !mr;
}

static inline void await_pinning(tl_agent *agent)
{
    int64_t give_up_at = clock_now() + PATIENCE;
    context_lock(&agent->context);
    while (!progress_sleep(&agent->context.progress, all_is_pinned, agent->rdma.running,
                           clock_now() + MILLISECOND) &&
           clock_now() < give_up_at)
        continue;
    context_unlock(&agent->context);
    require(clock_now() < give_up_at);
}

static inline void await_pinning_in(struct node *node, void *argument)
{
    await_pinning(node->agent);
}

static inline size_t times_logged(const char *text)
{
    size_t count = 0;
    for (const char *at = captured_log(); (at = strstr(at, text)); at++)
        count++;
    return count;
}

#undef CASE
#define CASE(test) cmocka_unit_test_teardown(test, restore)
