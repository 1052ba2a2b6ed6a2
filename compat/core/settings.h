/* Towline's options, from what operators tell NIXL and UCX. A TOWLINE_* variable beats theirs. */
#pragma once

#include "core.h"

#include <towline/directory.h>

#define SETTING_SIZE 4096
#define RDMA_FOLDER "/sys/class/infiniband"

/* Options that own their values. */
struct options {
    tl_option at[16];
    size_t count;
    const char *source_of_ports; /* the setting of NIXL's that gave `tcp_port`, if one did */
    bool is_incomplete;          /* for lack of memory */
};

/* ---- config.c ---- */

/* One of NIXL's settings, trimmed: its variable, or else the key in its TOML file, or else "". */
nx_status config_get(const char *name, char value[SETTING_SIZE]);

/* The text without surrounding space. NULL counts as empty. */
nx_text trimmed(const char *text);

/* Whether the text, in any case, is one of the words that spaces separate. */
bool is_one_of(nx_text text, const char *words);

/* ---- settings.c ---- */

#define YES "1 y yes on true enable"
#define NO "0 n no off false disable"

/* A backend's parameter, or NULL if it is missing or blank. */
const char *parameter(const tl_option *parameters, size_t count, const char *name);

/* Leaves out a NULL or empty value. */
void options_add(struct options *options, const char *name, const char *value);
void options_drop(struct options *options);

/* Whether the user has set TOWLINE_<name>. */
bool settings_has_own(const char *name);

/* tl_agent_create(), with errors that name the setting that the user gave. */
nx_status settings_create_agent(const char *name, const struct options *options, tl_agent **engine);

/* Each of the two adds to `options`, which the caller frees even after a failure. */
nx_status settings_for_agent(const tl_option *parameters, size_t count, const char *rdma_folder,
                             struct options *options);
nx_status settings_for_store(const char *kind, const tl_option *parameters, size_t count,
                             struct options *options);

/* The most detailed level that NIXL_LOG_LEVEL allows. */
int settings_log_level(void);

nx_status settings_has_telemetry(bool by_default, bool *is_on);

/* Starts the Prometheus endpoint, if the settings ask for one. */
nx_status settings_serve_metrics(tl_agent *engine, const char *name);

/* Errors: NX_ERR_INVALID_PARAM if no endpoints are set. */
nx_status settings_open_etcd(tl_agent *engine, tl_directory **directory);

/* ---- devices.c ---- */

/* The backend's own choice of devices, or NULL. */
const char *devices_chosen(const tl_option *parameters, size_t count);

/* Adds the options that choose interfaces and RDMA NICs. */
void devices_choose(const tl_option *parameters, size_t count, const char *rdma_folder,
                    struct options *options);
