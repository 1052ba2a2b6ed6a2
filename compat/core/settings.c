#include "settings.h"

#include "agent.h"

#include <towline/metrics.h>

const char *parameter(const tl_option *parameters, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(parameters[i].name, name) && trimmed(parameters[i].value).size)
            return parameters[i].value;
    }
    return NULL;
}

void options_add(struct options *options, const char *name, const char *value)
{
    if (!value || !*value)
        return;
    char *copy = options->count < COUNT_OF(options->at) ? strdup(value) : NULL;
    if (copy)
        options->at[options->count++] = (tl_option){name, copy};
    else
        options->is_incomplete = true;
}

void options_drop(struct options *options)
{
    while (options->count) {
        char *value = (char *)options->at[--options->count].value;
        explicit_bzero(value, strlen(value)); /* it may be a secret */
        free(value);
    }
}

static nx_text own_setting(const char *name)
{
    char variable[64];
    snprintf(variable, sizeof variable, "TOWLINE_%s", name);
    return trimmed(secure_getenv(variable));
}

bool settings_has_own(const char *name)
{
    return own_setting(name).size;
}

int settings_log_level(void)
{
    nx_text level = trimmed(secure_getenv("NIXL_LOG_LEVEL"));
    /* NIXL's INFO is its quiet default in most deployments, so it does not turn Towline's on. */
    return is_one_of(level, "trace debug") ? TL_LOG_DEBUG
           : is_one_of(level, "error")     ? TL_LOG_ERROR
           : is_one_of(level, "fatal")     ? 0
                                           : TL_LOG_WARN;
}

static bool forbids_gpu_ipc(const char *engine_config)
{
    const char *given = engine_config ? strstr(engine_config, "TLS=") : NULL;
    nx_text list = trimmed(given ? given + strlen("TLS=") : secure_getenv("UCX_TLS"));
    return *list.bytes == '^' &&
           (strcasestr(list.bytes, "cuda_ipc") || strcasestr(list.bytes, "rocm_ipc"));
}

static void choose_ports(const char *engine_config, struct options *options)
{
    const char *given = engine_config ? strstr(engine_config, "TCP_PORT_RANGE=") : NULL;
    char range[SETTING_SIZE];
    if (given) {
        given += strlen("TCP_PORT_RANGE=");
        snprintf(range, sizeof range, "%.*s", (int)strcspn(given, ","), given);
    }
    const char *ports = given ? range : secure_getenv("UCX_TCP_PORT_RANGE");
    if (!trimmed(ports).size || (!given && settings_has_own("TCP_PORT")))
        return;
    options_add(options, "tcp_port", ports);
    options->source_of_ports = given ? "engine_config's TCP_PORT_RANGE" : "UCX_TCP_PORT_RANGE";
}

nx_status settings_create_agent(const char *name, const struct options *options, tl_agent **engine)
{
    tl_status status = tl_agent_create(name, options->at, options->count, engine);
    const char *error = tl_last_error();
    if (!status || !options->source_of_ports ||
        !(strstr(error, "tcp_port") || strstr(error, "cannot listen")))
        return outcome_as(NX_ERR_BACKEND, status);
    failure_set(status, "%s (the ports are from %s)", error, options->source_of_ports);
    return NX_ERR_BACKEND;
}

nx_status settings_for_agent(const tl_option *parameters, size_t count, const char *rdma_folder,
                             struct options *options)
{
    static const char *const levels[] = {"off", [TL_LOG_ERROR] = "error", [TL_LOG_DEBUG] = "debug"};
    devices_choose(parameters, count, rdma_folder, options);
    if (forbids_gpu_ipc(parameter(parameters, count, "engine_config")) &&
        !settings_has_own("GPU_IPC"))
        options_add(options, "gpu_ipc", "off");
    choose_ports(parameter(parameters, count, "engine_config"), options);
    options_add(options, "metrics", "off"); /* settings_serve_metrics() starts the endpoint */
    if (!settings_has_own("LOG"))
        options_add(options, "log", levels[settings_log_level()]);
    return options->is_incomplete ? OUT_OF_MEMORY() : NX_SUCCESS;
}

static const char *to_addressing(const char *value)
{
    return is_one_of(trimmed(value), YES) ? "virtual" : "path";
}

/* Whatever is neither of NIXL's words is left for the store to refuse. */
static const char *to_checksum(const char *value)
{
    return is_one_of(trimmed(value), "required")    ? "off"
           : is_one_of(trimmed(value), "supported") ? "on"
                                                    : value;
}

static const struct store_option {
    const char *kind, *ours;
    const char *theirs;   /* the parameter, if its name differs */
    const char *setting;  /* applies without the parameter */
    const char *fallback; /* where NIXL's default is not the store's */
    const char *(*convert)(const char *value);
} store_options[] = {
    {"s3", "region"},
    {"s3", "access_key"},
    {"s3", "secret_key"},
    {"s3", "session_token"},
    {"s3", "ca_bundle"},
    {"s3", "scheme"},
    {"s3", "bucket", NULL, "AWS_DEFAULT_BUCKET"},
    {"s3", "endpoint", "endpoint_override", "AWS_ENDPOINT_OVERRIDE"},
    {"s3", "addressing", "use_virtual_addressing", .fallback = "auto", to_addressing},
    {"s3", "checksum", "req_checksum", .convert = to_checksum},
    {"s3", "read_checksum", "resp_checksum", .convert = to_checksum},
    /* AWS's C++ SDK ignores http_proxy, and signs nothing if it finds no credentials. */
    {"s3", "proxy", .fallback = "off"},
    {"s3", "anonymous", .fallback = "auto"},
    {"azure", "account_name"},
    {"azure", "account_key"},
    {"azure", "sas_token"},
    {"azure", "connection_string", NULL, "AZURE_STORAGE_CONNECTION_STRING"},
    {"azure", "ca_bundle", NULL, "AZURE_CA_BUNDLE"},
    {"azure", "account_url", NULL, "AZURE_STORAGE_ACCOUNT_URL"},
    {"azure", "container", "container_name", "AZURE_STORAGE_CONTAINER_NAME"},
};

nx_status settings_for_store(const char *kind, const tl_option *parameters, size_t count,
                             struct options *options)
{
    for (const struct store_option *each = store_options;
         each < store_options + COUNT_OF(store_options); each++) {
        if (strcmp(each->kind, kind) != 0)
            continue;
        char setting[SETTING_SIZE] = "";
        const char *value = parameter(parameters, count, each->theirs ?: each->ours);
        if (!value && each->setting)
            TRY(config_get(each->setting, setting));
        if (!*(value = value ?: setting))
            value = each->fallback;
        else if (each->convert)
            value = each->convert(value);
        options_add(options, each->ours, value);
    }
    return options->is_incomplete ? OUT_OF_MEMORY() : NX_SUCCESS;
}

nx_status settings_has_telemetry(bool by_default, bool *is_on)
{
    char given[SETTING_SIZE];
    TRY(config_get("NIXL_TELEMETRY_ENABLE", given));
    if (*given && !is_one_of(trimmed(given), YES " " NO))
        return REFUSE(NX_ERR_UNKNOWN, "NIXL_TELEMETRY_ENABLE is '%s', which is neither yes nor no",
                      given);
    *is_on = *given ? is_one_of(trimmed(given), YES) : by_default;
    return NX_SUCCESS;
}

/* Leaves `address` empty for no endpoint. */
static nx_status find_metrics_address(char *address, size_t size)
{
    nx_text own = own_setting("METRICS");
    if (own.size) {
        if (!is_one_of(own, NO) || is_one_of(own, "0")) /* port 0 picks one */
            snprintf(address, size, "%.*s", (int)own.size, own.bytes);
        return NX_SUCCESS;
    }
    bool is_on;
    char exporter[SETTING_SIZE], local[SETTING_SIZE], port[SETTING_SIZE];
    TRY(settings_has_telemetry(false, &is_on));
    TRY(config_get("NIXL_TELEMETRY_EXPORTER", exporter));
    if (!is_on || !*exporter)
        return NX_SUCCESS;
    if (!is_one_of(trimmed(exporter), "prometheus")) {
        log_line(TL_LOG_WARN, "NIXL_TELEMETRY_EXPORTER: there is only 'prometheus', not '%s'",
                 exporter);
        return NX_SUCCESS;
    }
    TRY(config_get("NIXL_TELEMETRY_PROMETHEUS_LOCAL", local));
    TRY(config_get("NIXL_TELEMETRY_PROMETHEUS_PORT", port));
    snprintf(address, size, "%s:%s", is_one_of(trimmed(local), NO) ? "0.0.0.0" : "",
             *port ? port : "9090");
    return NX_SUCCESS;
}

/* Every rank is given the same port, and clients expect a process that loses it to run on. */
nx_status settings_serve_metrics(tl_agent *engine, const char *name)
{
    char address[2 * SETTING_SIZE] = "";
    TRY(find_metrics_address(address, sizeof address));
    tl_status status = *address ? tl_metrics_serve(engine, address, TL_METRICS_NIXL_NAMES) : TL_OK;
    if (status != TL_ERR_SYSTEM && status != TL_ERR_UNSUPPORTED)
        return outcome_as(NX_ERR_BACKEND, status);
    log_line(TL_LOG_WARN, "agent '%s' exports no metrics: %s", name, tl_last_error());
    return NX_SUCCESS;
}

/* An empty option takes Towline's own variable. */
nx_status settings_open_etcd(tl_agent *engine, tl_directory **directory)
{
    char endpoints[SETTING_SIZE] = "", prefix[SETTING_SIZE] = "";
    if (!settings_has_own("ETCD_ENDPOINTS")) {
        TRY(config_get("NIXL_ETCD_ENDPOINTS", endpoints));
        if (!*endpoints)
            return REFUSE(NX_ERR_INVALID_PARAM, "give an address, or set NIXL_ETCD_ENDPOINTS");
    }
    bool has_own_prefix = settings_has_own("ETCD_NAMESPACE");
    if (!has_own_prefix)
        TRY(config_get("NIXL_ETCD_NAMESPACE", prefix));
    tl_option options[] = {{"endpoints", endpoints},
                           {"namespace", *prefix || has_own_prefix ? prefix : "/nixl/agents"}};
    return outcome(tl_directory_open(engine, options, COUNT_OF(options), directory));
}
