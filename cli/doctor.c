/* `towline doctor`: a list of checks, each with its state and the reason for it. */
#include "bench.h"
#include "commands.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/nics.h"
#include "platform/pages.h"
#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <dlfcn.h>
#include <link.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

static const char help[] =
    "Usage: towline doctor [--json]\n"
    "\n"
    "Shows what is available with this environment's TOWLINE_* settings, what is not and why, and\n"
    "moves checked data to a second process over each path. Exits with 1 if something failed.";

/* States: "ok"; "off" for what is not available; "warning" for what may get in the way; "failed"
 * for what should work and does not. */
PRINTF_LIKE(4)
static void add_check(json_t *checks, const char *name, const char *state, const char *format, ...)
{
    char detail[2 * TL_MAX_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    json_t *text = json_string(detail);
    json_array_append_new(checks, json_pack("{s:s, s:s, s:o}", "name", name, "state", state,
                                            "detail", text ?: json_string("(not UTF-8)")));
}

static void check_machine(json_t *checks)
{
    struct utsname system;
    cpu_set_t cores;
    uname(&system);
    add_check(checks, "machine", "ok",
              "%s %s on %s; %u cores, %zu KiB pages, %zu open files allowed", system.sysname,
              system.release, system.machine, system_cores(&cores), page_size() / KIB, fd_limit());
}

static void self_test(json_t *checks, const char *transport)
{
    for (const struct path *path = paths; path < paths + PATH_COUNT; path++) {
        if (strcmp(path->transport, transport) != 0)
            continue;
        char name[64];
        snprintf(name, sizeof name, "self-test %.*s", (int)sizeof path->name, path->name);
        struct runner runner = {bench_plan(JOB_SCALING, 16 * MIB)};
        runner.plan.path = *path;
        tl_status status =
            shape_of_size(runner.plan.shapes, 4000, runner.plan.total_size) ?: bench_run(&runner);
        add_check(checks, name, status ? "failed" : "ok", "%s",
                  status ? tl_last_error()
                         : "read and wrote scattered blocks; every byte is right");
    }
}

static bool has_secret(void)
{
    return !text_matches(getenv("TOWLINE_SECRET"), "");
}

static void check_secret(json_t *checks, tl_agent *agent)
{
    if (!has_secret()) {
        add_check(checks, "secret", "off",
                  "TOWLINE_SECRET is not set, so metadata by address is only for this user in "
                  "this network namespace");
        return;
    }
    uint16_t port = 0;
    tl_peer *peer = NULL;
    char address[32];
    tl_status status = tl_agent_listen(agent, "localhost", &port);
    snprintf(address, sizeof address, "localhost:%u", port);
    if (!status)
        status = tl_peer_fetch(agent, address, &(tl_patience){.timeout = 10 * SECOND}, &peer);
    add_check(checks, "secret", status ? "failed" : "ok", "%s",
              status ? tl_last_error() : "fetched metadata over TLS 1.3 with TOWLINE_SECRET");
    tl_peer_release(peer);
}

static void check_plugins(json_t *checks)
{
    static const struct {
        const char *name, *check, *detail;
    } plugins[] = {
        {"objects", "S3 and Azure", "the plugin loads; no server was contacted"},
        {"etcd", "etcd plugin", "loads, for finding peers by name; no server was contacted"},
        {"http", "http plugin", "loads, for serving metrics"},
        {"uring", "uring plugin", "loads, for files"},
        {"ucx", "ucx plugin", "loads; it opens UCX when an agent uses RDMA"},
        {"libfabric", "libfabric plugin", "loads; it opens libfabric when an agent uses RDMA"},
    };
    const tl_plugin *plugin;
    if (plugin_load("tls", sizeof(tl_tls), &plugin))
        add_check(checks, "tls plugin", has_secret() ? "failed" : "off", "%s", tl_last_error());
    else
        add_check(checks, "tls plugin", "ok", "%s", ((const tl_tls *)plugin)->library_version());
    for (size_t i = 0; i < COUNT_OF(plugins); i++) {
        bool loads = !plugin_load(plugins[i].name, sizeof *plugin, &plugin);
        add_check(checks, plugins[i].check, loads ? "ok" : "off", "%s",
                  loads ? plugins[i].detail : tl_last_error());
    }
}

static void check_storage(json_t *checks, tl_agent *agent)
{
    tl_peer *files;
    tl_peer_info info;
    if (tl_store_open(agent, "file", NULL, 0, &files) ||
        tl_peer_describe(files, &info, sizeof info)) {
        add_check(checks, "files", "failed", "%s", tl_last_error());
    } else {
        add_check(checks, "files", "ok", "through %s", info.explanation);
        tl_peer_release(files);
    }
}

static void check_agent(json_t *checks)
{
    tl_agent *agent;
    tl_agent_info info;
    if (tl_agent_create("doctor", NULL, 0, &agent) ||
        tl_agent_describe(agent, &info, sizeof info)) {
        add_check(checks, "agent", "failed", "%s", tl_last_error());
        return;
    }
    add_check(checks, "copy kernel", "ok", "%s", info.copy_kernel);
    tl_transport_info transport;
    bool has_rdma = false;
    for (size_t i = 0; !tl_agent_transport(agent, i, &transport, sizeof transport); i++) {
        add_check(checks, transport.name, transport.listening ? "ok" : "off", "%s%s",
                  transport.listening ? "listening on " : "", transport.detail);
        if (transport.listening)
            self_test(checks, transport.name);
        has_rdma |= transport.listening && strcmp(transport.name, "shm") != 0 &&
                    strcmp(transport.name, "tcp") != 0;
    }
    struct nics nics;
    if (!has_rdma && nics_find(SYSFS, NULL, &nics) == TL_OK)
        add_check(checks, "RDMA", "warning",
                  "this host has the NIC %s, but other hosts are reached over TCP; see above",
                  nics.at->name);
    else if (!has_rdma && nics.lacks_access)
        add_check(checks, "RDMA", "warning", "%s", tl_last_error());
    check_secret(checks, agent);
    check_storage(checks, agent);
    tl_agent_release(agent);
}

/* Gives the first match's name, without ".dist-info". */
static bool find_distribution(const struct origin *origin, const char *pattern, char name[NAME_MAX])
{
    glob_t matches;
    origin_match_packages(origin, pattern, &matches);
    bool found = matches.gl_pathc > 0;
    if (found) {
        const char *folder = strrchr(matches.gl_pathv[0], '/') + 1;
        snprintf(name, NAME_MAX, "%.*s", (int)(strrchr(folder, '.') - folder), folder);
    }
    globfree(&matches);
    return found;
}

/* Only the loader knows all the places where it would look, so the library is really loaded. */
static void check_nixl_library(json_t *checks, const char *name, bool has_our_package)
{
    static const char folder[] = "$(python -m nixl --library-dir)";
    struct link_map *found = NULL;
    void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    const char *reason = library ? NULL : dlerror();
    if (library && !dlinfo(library, RTLD_DI_LINKMAP, (void *)&found)) {
        if (dlsym(library, "nx_agent_create"))
            add_check(checks, name, "ok", "a program gets Towline's, %s", found->l_name);
        else
            add_check(checks, name, "warning",
                      "a program gets %s, which is not Towline's; put %s first in LD_LIBRARY_PATH",
                      found->l_name, folder);
    } else if (reason && strncmp(reason, name, strlen(name)) != 0) {
        add_check(checks, name, "warning", "a program finds one that cannot load: %s", reason);
    } else if (has_our_package) {
        add_check(checks, name, "off",
                  "only a program that imports nixl gets it; for others, put %s in LD_LIBRARY_PATH",
                  folder);
    }
}

static void check_nixl(json_t *checks)
{
    struct origin origin;
    char ours[NAME_MAX], theirs[NAME_MAX];
    if (origin_find(&origin))
        return;
    bool has_ours = find_distribution(&origin, "nixl-*+towline*.dist-info", ours);
    if (find_distribution(&origin, "nixl[-_]cu1[23]-*.dist-info", theirs))
        add_check(checks, "nixl", has_ours ? "failed" : "warning",
                  "NVIDIA's %s is installed%s, and some clients import nixl_cu13 or nixl_cu12 "
                  "before nixl. To run them on Towline: `pip uninstall -y nixl nixl-cu12 "
                  "nixl-cu13`, then `pip install ./compat` in Towline's repository",
                  theirs, has_ours ? " beside Towline's nixl" : "");
    else if (has_ours)
        add_check(checks, "nixl", "ok", "Towline's %s is installed", ours);
    check_nixl_library(checks, "libnixl.so", has_ours);
    check_nixl_library(checks, "libnixl_capi.so", has_ours);
}

static void check_gpu(json_t *checks)
{
    tl_gpu_info gpu;
    tl_status status = tl_gpu_describe(&gpu, sizeof gpu);
    if (status)
        add_check(checks, "GPU memory", status == TL_ERR_UNSUPPORTED ? "off" : "failed", "%s",
                  tl_last_error());
    else
        add_check(checks, "GPU memory", "ok", "%s %d.%d, with %d GPU(s); %s", gpu.runtime,
                  gpu.major, gpu.minor, gpu.count, gpu.explanation);
}

static const char *field(const json_t *check, const char *name)
{
    return json_string_value(json_object_get(check, name));
}

int doctor_command(int argc, char **argv)
{
    bool as_json = argc == 2 && !strcmp(argv[1], "--json");
    if (argc > 1 && !as_json) {
        bool asked = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");
        if (!asked)
            fprintf(stderr, "towline doctor: unexpected '%s'\n\n", argv[argc - 1]);
        fprintf(asked ? stdout : stderr, "%s\n", help);
        return asked ? EXIT_SUCCESS : EXIT_USAGE;
    }
    json_t *checks = json_array(), *check;
    check_machine(checks);
    check_agent(checks);
    check_plugins(checks);
    check_gpu(checks);
    check_nixl(checks);

    bool healthy = true;
    size_t index;
    if (!as_json)
        printf("Towline %s\n\n", tl_version());
    json_array_foreach (checks, index, check) {
        healthy &= strcmp(field(check, "state"), "failed") != 0;
        if (!as_json)
            printf("%-7s %-20s %s\n", field(check, "state"), field(check, "name"),
                   field(check, "detail"));
    }
    if (as_json)
        print_json(json_pack("{s:s, s:b, s:O}", "version", tl_version(), "healthy", healthy,
                             "checks", checks));
    json_decref(checks);
    return healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}
