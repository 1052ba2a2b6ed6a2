#include "agent/variables.h"

#include "platform/text.h"
#include "platform/util.h"

#include <fnmatch.h>
#include <stdio.h>
#include <strings.h>

#define PREFIX "TOWLINE_"

/* tests/python/test_variables.py holds both lists against the sources. */
static const char *const settings[] = {"ADVERTISE",
                                       "CMA",
                                       "CPUS",
                                       "ENCRYPT",
                                       "ETCD_CA",
                                       "ETCD_CERTIFICATE",
                                       "ETCD_ENDPOINTS",
                                       "ETCD_KEY",
                                       "ETCD_LEASE",
                                       "ETCD_NAMESPACE",
                                       "ETCD_PASSWORD",
                                       "ETCD_USER",
                                       "GPU_IPC",
                                       "GPU_RUNTIME",
                                       "GPU_SHARE",
                                       "INTERFACES",
                                       "LOG",
                                       "METRICS",
                                       "NOTIFICATION_BACKLOG",
                                       "PLUGIN_DIR",
                                       "PROGRESS_THREADS",
                                       "RDMA_DEVICES",
                                       "RDMA_DIRECT",
                                       "RDMA_LIBRARY_DIR",
                                       "SECRET",
                                       "SOCKET_DIR",
                                       "STALL_TIMEOUT",
                                       "STREAMS",
                                       "TCP_PORT",
                                       "TRACE",
                                       "TRANSPORTS"};

/* An image may keep these from its build. None is ever suggested. */
static const char *const build_settings[] = {"AWS_SOURCES",
                                             "BUNDLE",
                                             "CLI",
                                             "COVERAGE",
                                             "CUDA_ARCHITECTURES",
                                             "DEPENDENCY_DIR",
                                             "FETCH_DEPENDENCIES",
                                             "FUZZ",
                                             "NIXL_CXX",
                                             "NIXL_VERSION",
                                             "NVCC",
                                             "PYTHON",
                                             "RDMA_PREFIX",
                                             "SANITIZE",
                                             "TESTS",
                                             "WERROR"};

static bool is_among(const char *name, const char *const *names, size_t count)
{
    while (count && strcmp(name, names[count - 1]) != 0)
        count--;
    return count > 0;
}

/* Kubernetes gives a pod these for each Service that is named "towline" or "towline-...". */
static bool is_from_kubernetes(const char *name, const char *value)
{
    static const char *const patterns[] = {"*_SERVICE_HOST", "*_SERVICE_PORT*", "*_PORT_[0-9]*_*"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        if (!fnmatch(patterns[i], name, 0))
            return true;
    }
    return !fnmatch("*_PORT", name, 0) && !fnmatch("*p://*", value, 0); /* tcp, udp or sctp */
}

/* The share of their letters that the names have in common, in order and in any case. A name that
 * holds the other comes before all that do not. */
static double likeness(const char *typed, const char *known)
{
    size_t common[VARIABLE_SIZE] = {0}, length = strlen(typed);
    for (const char *letter = known; *letter; letter++) {
        for (size_t i = 1, diagonal = 0; i <= length; i++) {
            size_t above = common[i];
            common[i] =
                strncasecmp(&typed[i - 1], letter, 1) ? MAX(above, common[i - 1]) : diagonal + 1;
            diagonal = above;
        }
    }
    bool holds = strcasestr(typed, known) || strcasestr(known, typed);
    return 2.0 * (double)common[length] / (double)(length + strlen(known)) + holds;
}

static const char *nearest_setting(const char *typed)
{
    const char *nearest = settings[0];
    for (size_t i = 1; i < COUNT_OF(settings); i++) {
        if (likeness(typed, settings[i]) > likeness(typed, nearest))
            nearest = settings[i];
    }
    return nearest;
}

bool variable_is_unknown(const char *entry, struct unknown_variable *unknown)
{
    const char *equals = strchr(entry, '='), *rest = unknown->name + strlen(PREFIX);
    if (strncasecmp(entry, PREFIX, strlen(PREFIX)) != 0 || !equals || text_matches(equals + 1, ""))
        return false;
    snprintf(unknown->name, sizeof unknown->name, "%.*s", (int)(equals - entry), entry);
    bool is_known = is_among(rest, settings, COUNT_OF(settings)) ||
                    is_among(rest, build_settings, COUNT_OF(build_settings));
    if ((is_known && !strncmp(entry, PREFIX, strlen(PREFIX))) ||
        is_from_kubernetes(unknown->name, equals + 1))
        return false;
    snprintf(unknown->warning, sizeof unknown->warning,
             "%s is not a setting, and has no effect; the nearest is " PREFIX "%s",
             text_is_name(unknown->name, strlen(unknown->name)) ? unknown->name : "a variable",
             nearest_setting(rest));
    return true;
}
