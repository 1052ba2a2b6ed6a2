#include "platform/cores.h"

#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHORTEST_SLICE (100 * MICROSECOND)

tl_status cores_from_text(const char *text, cpu_set_t *cores)
{
    CPU_ZERO(cores);
    uint64_t highest = (uint64_t)MIN(sysconf(_SC_NPROCESSORS_CONF), CPU_SETSIZE) - 1;
    for (char item[64]; text_next_item(&text, item, sizeof item);) {
        char *dash = strchr(item, '-');
        if (dash)
            *dash = '\0';
        uint64_t first, last;
        if (text_to_integer(item, 0, highest, &first) ||
            text_to_integer(dash ? dash + 1 : item, first, highest, &last))
            return FAIL(TL_ERR_INVALID, "%s; write cores as in 0-3,8", tl_last_error());
        for (; first <= last; first++)
            CPU_SET(first, cores);
    }
    return CPU_COUNT(cores) ? TL_OK : FAIL(TL_ERR_INVALID, "it names no core");
}

/* No quota reads "max" in version 2, and -1 in version 1. */
static unsigned quota_of(const char *group, bool is_version_1)
{
    char text[64], *rest;
    long quota = strtol(
        system_read_text(group, is_version_1 ? "cpu.cfs_quota_us" : "cpu.max", text, sizeof text),
        &rest, 10);
    if (quota <= 0)
        return UINT_MAX;
    long period = strtol(
        is_version_1 ? system_read_text(group, "cpu.cfs_period_us", text, sizeof text) : rest, NULL,
        10);
    return period > 0 ? (unsigned)MIN((quota - 1) / period + 1, CPU_SETSIZE) : UINT_MAX;
}

unsigned cores_in_quota(const char *root)
{
    char listing[4096],
        *lines = system_read_text(root, "proc/self/cgroup", listing, sizeof listing);
    unsigned least = UINT_MAX;
    for (char *line; (line = strsep(&lines, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        char listed[64], group[PATH_MAX];
        if (!line)
            continue;
        snprintf(listed, sizeof listed, ",%s,", controllers);
        if (*controllers && !strstr(listed, ",cpu,"))
            continue;
        /* A container may see its own group at the top, so every level up to that is read. */
        size_t top =
            (size_t)snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, controllers);
        text_append(group, sizeof group, "%s", line);
        for (char *end = strchr(group, '\0'); end && end >= group + top;
             end = strrchr(group, '/')) {
            *end = '\0';
            least = MIN(least, quota_of(group, *controllers));
        }
    }
    return least;
}

/* The kernel's `sched_attr`, which C libraries before glibc 2.41 do not declare. */
struct scheduling {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
};

void cores_wake_promptly(bool is_wanted)
{
    struct scheduling scheduling = {0};
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) ||
        scheduling.policy != SCHED_OTHER)
        return;
    scheduling.runtime = is_wanted ? SHORTEST_SLICE : 0;
    syscall(SYS_sched_setattr, 0, &scheduling, 0);
}
