#include "agent/options.h"

#include "agent/secret.h"
#include "platform/cores.h"
#include "platform/option_table.h"
#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { TCP = 1 }; /* in known_transports */
static const char all_transports[] = "shm, ucx, libfabric, tcp";

/* False if no transport or RDMA library has that name. */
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

static tl_status parse_transports(const char *value, void *field)
{
    struct options *options = field;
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

/* The path is made absolute, so that it survives a change of directory. */
static tl_status parse_folder(const char *value, void *field)
{
    *(char **)field = realpath(value, NULL);
    return *(char **)field ? TL_OK : FAIL(TL_ERR_INVALID, "cannot use '%s': %m", value);
}

static tl_status parse_ports(const char *value, void *field)
{
    return text_to_ports(value, field);
}

static tl_status parse_cpus(const char *value, void *field)
{
    return cores_from_text(value, field);
}

static tl_status parse_stall_timeout(const char *value, void *field)
{
    tl_status status = text_to_duration(value, field);
    if (!status && *(int64_t *)field < 10 * MILLISECOND)
        return FAIL(TL_ERR_INVALID, "'%s' is below the least, 10ms", value);
    return status;
}

static tl_status parse_percentage(const char *value, void *field)
{
    char number[16];
    size_t length = strlen(value);
    snprintf(number, sizeof number, "%.*s", (int)(length - (value[length - 1] == '%')), value);
    uint64_t share = 0;
    if (length >= sizeof number || text_to_integer(number, 1, 100, &share))
        return FAIL(TL_ERR_INVALID, "'%s' is not a whole percentage from 1 to 100", value);
    *(unsigned *)field = (unsigned)share;
    return TL_OK;
}

static tl_status parse_tristate(const char *value, void *field)
{
    bool is_auto = !strcasecmp(value, "auto"), is_on = false;
    if (!is_auto && text_to_switch(value, &is_on))
        return FAIL(TL_ERR_INVALID, "'%s' is not auto, on or off", value);
    *(enum tristate *)field = is_auto ? TRISTATE_AUTO : is_on ? TRISTATE_ON : TRISTATE_OFF;
    return TL_OK;
}

static tl_status parse_secret(const char *value, void *field)
{
    return secret_load(field, value);
}

static tl_status parse_log_level(const char *value, void *field)
{
    static const char *const levels[] = {"off", "error", "warn", "info", "debug", NULL};
    uint64_t level = LOG_WARN;
    tl_status status = strcasecmp(value, "warning") ? text_to_choice(value, levels, &level) : TL_OK;
    *(enum log_level *)field = (enum log_level)level;
    return status;
}

#define FIELD(member) OPTION_FIELD(struct options, member)

static const struct option_spec specs[] = {
    {"transports", "TOWLINE_TRANSPORTS", .parse = parse_transports}, /* fills several fields */
    {"interfaces", "TOWLINE_INTERFACES", FIELD(interfaces), OPTION_TEXT},
    {"advertise", "TOWLINE_ADVERTISE", FIELD(advertise), OPTION_TEXT},
    {"socket_dir", "TOWLINE_SOCKET_DIR", FIELD(socket_dir), .parse = parse_folder},
    /* Not TOWLINE_PORT, which Kubernetes sets for any service called "towline". */
    {"tcp_port", "TOWLINE_TCP_PORT", FIELD(tcp_port), .parse = parse_ports},
    {"streams", "TOWLINE_STREAMS", FIELD(streams), OPTION_INTEGER, 1, MAX_STREAMS},
    {"progress_threads", "TOWLINE_PROGRESS_THREADS", FIELD(threads), OPTION_INTEGER, 1, MAX_LOOPS},
    {"cpus", "TOWLINE_CPUS", FIELD(cpus), .parse = parse_cpus},
    {"cma", "TOWLINE_CMA", FIELD(cma), .parse = parse_tristate},
    {"stall_timeout", "TOWLINE_STALL_TIMEOUT", FIELD(stall_timeout), .parse = parse_stall_timeout},
    {"notification_backlog", "TOWLINE_NOTIFICATION_BACKLOG", FIELD(notification_backlog),
     OPTION_INTEGER, 1, UINT32_MAX},
    {"gpu_share", "TOWLINE_GPU_SHARE", FIELD(gpu_share), .parse = parse_percentage},
    {"gpu_ipc", "TOWLINE_GPU_IPC", FIELD(gpu_ipc), OPTION_SWITCH},
    {"secret", "TOWLINE_SECRET", FIELD(secret), .parse = parse_secret},
    {"encrypt", "TOWLINE_ENCRYPT", FIELD(encrypt), OPTION_SWITCH},
    {"rdma_devices", "TOWLINE_RDMA_DEVICES", FIELD(rdma_devices), OPTION_TEXT},
    {"rdma_direct", "TOWLINE_RDMA_DIRECT", FIELD(rdma_direct), .parse = parse_tristate},
    {"metrics", "TOWLINE_METRICS", FIELD(metrics), OPTION_TEXT},
    {"trace", "TOWLINE_TRACE", FIELD(trace), OPTION_TEXT},
    {"log", "TOWLINE_LOG", FIELD(log_level), .parse = parse_log_level},
};

static const struct option_table table = {specs, COUNT_OF(specs)};

tl_status options_load(struct options *options, const tl_option *given, size_t count)
{
    *options = (struct options){.stall_timeout = 30 * SECOND,
                                .notification_backlog = 65536,
                                .gpu_share = 8,
                                .gpu_ipc = true,
                                .log_level = LOG_WARN};
    parse_transports(all_transports, options);
    tl_status status = option_table_parse(&table, given, count, options);
    if (!status && options->encrypt && !options->secret.key)
        return FAIL(TL_ERR_INVALID,
                    "encrypt: it needs a `secret` (TOWLINE_SECRET) to make keys of");
    return status;
}

void options_free(struct options *options)
{
    option_table_free(&table, options);
    free(options->socket_dir);
    secret_free(&options->secret);
}
