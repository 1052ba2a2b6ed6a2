#include "core/options.h"

#include "platform/cores.h"
#include "platform/text.h"
#include "platform/util.h"
#include "transport/builtin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const tl_transport *const known_transports[MAX_TRANSPORTS] = {&shm_transport, &tcp_transport};
const char *const rdma_names[RDMA_LIBRARIES] = {"ucx", "libfabric"};

enum { TCP = 1 }; /* in known_transports */
static const char all_transports[] = "shm, ucx, libfabric, tcp";

bool options_allow(const struct options *options, size_t transport)
{
    for (size_t i = 0; i < options->transport_count; i++) {
        if (options->transports[i] == transport)
            return true;
    }
    return false;
}

bool options_prefer_rdma(const struct options *options, const tl_transport *transport)
{
    for (size_t i = 0; i < options->rdma.rank; i++) {
        if (known_transports[options->transports[i]] == transport)
            return false;
    }
    return true;
}

/* False if there is none of that name. */
static bool allow(struct options *options, const char *name)
{
    struct rdma_options *rdma = &options->rdma;
    for (size_t i = 0; i < RDMA_LIBRARIES; i++) {
        if (strcasecmp(name, rdma_names[i]) != 0)
            continue;
        if (!rdma->count)
            rdma->rank = options->transport_count;
        if (!rdma->count || (rdma->count == 1 && rdma->libraries[0] != i))
            rdma->libraries[rdma->count++] = i;
        return true;
    }
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        if (strcasecmp(name, known_transports[i]->name) != 0)
            continue;
        if (!options_allow(options, i))
            options->transports[options->transport_count++] = i;
        return true;
    }
    return false;
}

static tl_status set_transports(struct options *options, const char *value)
{
    options->transport_count = 0;
    options->rdma = (struct rdma_options){0};
    options->transports_chosen = value != all_transports;
    for (char item[64]; text_next_item(&value, item, sizeof item);) {
        if (!allow(options, item))
            return FAIL(TL_ERR_INVALID, "there is no transport '%s'; choose from %s", item,
                        all_transports);
    }
    options->rdma.is_strict = options->rdma.count && !options_allow(options, TCP);
    if (options->rdma.is_strict)
        options->transports[options->transport_count++] = TCP;
    return options->transport_count ? TL_OK
                                    : FAIL(TL_ERR_INVALID, "choose from %s", all_transports);
}

static tl_status set_text(char **field, const char *value)
{
    return (*field = strdup(value)) ? TL_OK : FAIL_NO_MEMORY("an option");
}

static tl_status set_interfaces(struct options *options, const char *value)
{
    return set_text(&options->interfaces, value);
}

static tl_status set_advertise(struct options *options, const char *value)
{
    return set_text(&options->advertise, value);
}

static tl_status set_metrics(struct options *options, const char *value)
{
    return set_text(&options->metrics, value);
}

static tl_status set_rdma_devices(struct options *options, const char *value)
{
    return set_text(&options->rdma_devices, value);
}

static tl_status set_encrypt(struct options *options, const char *value)
{
    return text_to_switch(value, &options->encrypt);
}

static tl_status set_socket_dir(struct options *options, const char *value)
{
    /* Absolute, so that it survives a change of directory. */
    options->socket_dir = realpath(value, NULL);
    return options->socket_dir ? TL_OK : FAIL(TL_ERR_INVALID, "cannot use '%s': %m", value);
}

static tl_status set_tcp_port(struct options *options, const char *value)
{
    uint64_t port = 0;
    tl_status status = text_to_integer(value, 0, UINT16_MAX, &port);
    options->tcp_port = (uint16_t)port;
    return status;
}

static tl_status set_streams(struct options *options, const char *value)
{
    uint64_t streams = 0;
    tl_status status = text_to_integer(value, 1, MAX_STREAMS, &streams);
    options->streams = (unsigned)streams;
    return status;
}

static tl_status set_threads(struct options *options, const char *value)
{
    uint64_t threads = 0;
    tl_status status = text_to_integer(value, 1, MAX_ENGINES, &threads);
    options->threads = (unsigned)threads;
    return status;
}

static tl_status set_cpus(struct options *options, const char *value)
{
    return cores_from_text(value, &options->cpus);
}

static tl_status set_stall_timeout(struct options *options, const char *value)
{
    tl_status status = text_to_duration(value, &options->stall_timeout);
    if (!status && options->stall_timeout < 10 * MILLISECOND)
        return FAIL(TL_ERR_INVALID, "'%s' is below the least, 10ms", value);
    return status;
}

static tl_status set_notification_backlog(struct options *options, const char *value)
{
    return text_to_integer(value, 1, UINT32_MAX, &options->notification_backlog);
}

static tl_status set_gpu_share(struct options *options, const char *value)
{
    char number[16];
    size_t length = strlen(value);
    snprintf(number, sizeof number, "%.*s", (int)(length - (value[length - 1] == '%')), value);
    uint64_t share = 0;
    if (length >= sizeof number || text_to_integer(number, 1, 100, &share))
        return FAIL(TL_ERR_INVALID, "'%s' is not a whole percentage from 1 to 100", value);
    options->gpu_share = (unsigned)share;
    return TL_OK;
}

static tl_status set_gpu_ipc(struct options *options, const char *value)
{
    return text_to_switch(value, &options->gpu_ipc);
}

static tl_status set_secret(struct options *options, const char *value)
{
    return secret_load(&options->secret, value);
}

static tl_status set_log(struct options *options, const char *value)
{
    static const struct {
        const char *name;
        enum log_level level;
    } levels[] = {{"off", LOG_OFF},      {"error", LOG_ERROR}, {"warn", LOG_WARN},
                  {"warning", LOG_WARN}, {"info", LOG_INFO},   {"debug", LOG_DEBUG}};
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (!strcasecmp(value, levels[i].name)) {
            options->log_level = levels[i].level;
            return TL_OK;
        }
    }
    return FAIL(TL_ERR_INVALID, "'%s' is not off, error, warn, info or debug", value);
}

static const struct setting {
    const char *name, *variable;
    tl_status (*set)(struct options *options, const char *value);
} settings[] = {
    {"transports", "TOWLINE_TRANSPORTS", set_transports},
    {"interfaces", "TOWLINE_INTERFACES", set_interfaces},
    {"advertise", "TOWLINE_ADVERTISE", set_advertise},
    {"socket_dir", "TOWLINE_SOCKET_DIR", set_socket_dir},
    /* Not TOWLINE_PORT, which Kubernetes sets for any service called "towline". */
    {"tcp_port", "TOWLINE_TCP_PORT", set_tcp_port},
    {"streams", "TOWLINE_STREAMS", set_streams},
    {"progress_threads", "TOWLINE_PROGRESS_THREADS", set_threads},
    {"cpus", "TOWLINE_CPUS", set_cpus},
    {"stall_timeout", "TOWLINE_STALL_TIMEOUT", set_stall_timeout},
    {"notification_backlog", "TOWLINE_NOTIFICATION_BACKLOG", set_notification_backlog},
    {"gpu_share", "TOWLINE_GPU_SHARE", set_gpu_share},
    {"gpu_ipc", "TOWLINE_GPU_IPC", set_gpu_ipc},
    {"secret", "TOWLINE_SECRET", set_secret},
    {"encrypt", "TOWLINE_ENCRYPT", set_encrypt},
    {"rdma_devices", "TOWLINE_RDMA_DEVICES", set_rdma_devices},
    {"metrics", "TOWLINE_METRICS", set_metrics},
    {"log", "TOWLINE_LOG", set_log},
};

static tl_status apply(struct options *options, const struct setting *setting, const char *given)
{
    if (given && !given[strspn(given, " \t\n\v\f\r")])
        given = NULL;
    char *value = text_trimmed(given ? given : getenv(setting->variable));
    if (!value)
        return FAIL_NO_MEMORY("an option");
    tl_status status = *value ? setting->set(options, value) : TL_OK;
    explicit_bzero(value, strlen(value)); /* it may be the secret */
    free(value);
    if (status)
        error_set("%s: %s", given ? setting->name : setting->variable, tl_last_error());
    return status;
}

static tl_status no_such_option(const char *name)
{
    char known[512] = "";
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        text_append(known, sizeof known, "%s%s", i ? ", " : "", settings[i].name);
    return FAIL(TL_ERR_INVALID, "there is no option '%s'; there are %s", name, known);
}

tl_status options_load(struct options *options, const tl_option *given, size_t count)
{
    *options = (struct options){.stall_timeout = 30 * SECOND,
                                .notification_backlog = 65536,
                                .gpu_share = 100,
                                .gpu_ipc = true,
                                .log_level = LOG_WARN};
    set_transports(options, all_transports);

    const char *values[COUNT_OF(settings)] = {0};
    for (size_t i = 0; i < count; i++) {
        const char *name = given[i].name ? given[i].name : "";
        size_t index = 0;
        while (index < COUNT_OF(settings) && strcasecmp(name, settings[index].name) != 0)
            index++;
        if (index == COUNT_OF(settings))
            return no_such_option(name);
        values[index] = given[i].value;
    }
    tl_status status = TL_OK;
    for (size_t i = 0; i < COUNT_OF(settings) && !status; i++)
        status = apply(options, &settings[i], values[i]);
    if (!status && options->encrypt && !options->secret.key)
        return FAIL(TL_ERR_INVALID,
                    "encrypt: it needs a `secret` (TOWLINE_SECRET) to make keys of");
    return status;
}

void options_free(struct options *options)
{
    free(options->interfaces);
    free(options->advertise);
    free(options->socket_dir);
    free(options->metrics);
    free(options->rdma_devices);
    secret_free(&options->secret);
}
