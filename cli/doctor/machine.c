/* Checks of what this host and this installation can do. */
#include "bench.h"
#include "doctor/doctor.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/nics.h"
#include "platform/pages.h"
#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

static void check_system(struct doctor *doctor)
{
    struct utsname system;
    cpu_set_t cores;
    uname(&system);
    add_finding(doctor, "machine", OK,
                "%s %s on %s; %u cores, %zu KiB pages, %zu open files allowed", system.sysname,
                system.release, system.machine, system_cores(&cores), page_size() / KIB,
                fd_limit());
}

static void self_test(struct doctor *doctor, const char *transport)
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
        add_finding(doctor, name, status ? FAILED : OK, "%s",
                    status ? tl_last_error()
                           : "read and wrote scattered blocks; every byte is right");
    }
}

static bool has_secret(void)
{
    return !text_matches(getenv("TOWLINE_SECRET"), "");
}

static void check_secret(struct doctor *doctor, tl_agent *agent)
{
    if (!has_secret()) {
        add_finding(doctor, "secret", OFF,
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
    add_finding(doctor, "secret", status ? FAILED : OK, "%s",
                status ? tl_last_error() : "fetched metadata over TLS 1.3 with TOWLINE_SECRET");
    tl_peer_release(peer);
}

static void check_plugins(struct doctor *doctor)
{
    static const struct {
        const char *name, *check, *detail;
    } plugins[] = {
        {"objects", "S3 and Azure", "the plugin loads; no server was contacted"},
        {"etcd", "etcd plugin", "loads, for finding peers by name; no server was contacted"},
        {"safetensors", "safetensors plugin", "loads, for loading weights"},
        {"http", "http plugin", "loads, for serving metrics"},
        {"uring", "uring plugin", "loads, for files"},
        {"ucx", "ucx plugin", "loads; it opens UCX when an agent uses RDMA"},
        {"libfabric", "libfabric plugin", "loads; it opens libfabric when an agent uses RDMA"},
    };
    const tl_plugin *plugin;
    if (plugin_load("tls", sizeof(tl_tls), &plugin))
        add_finding(doctor, "tls plugin", has_secret() ? FAILED : OFF, "%s", tl_last_error());
    else
        add_finding(doctor, "tls plugin", OK, "%s", ((const tl_tls *)plugin)->library_version());
    for (size_t i = 0; i < COUNT_OF(plugins); i++) {
        bool loads = !plugin_load(plugins[i].name, sizeof *plugin, &plugin);
        add_finding(doctor, plugins[i].check, loads ? OK : OFF, "%s",
                    loads ? plugins[i].detail : tl_last_error());
    }
}

static void check_storage(struct doctor *doctor, tl_agent *agent)
{
    tl_peer *files;
    tl_peer_info info;
    if (tl_store_open(agent, "file", NULL, 0, &files) ||
        tl_peer_describe(files, &info, sizeof info)) {
        add_finding(doctor, "files", FAILED, "%s", tl_last_error());
    } else {
        add_finding(doctor, "files", OK, "through %s", info.explanation);
        tl_peer_release(files);
    }
}

static void check_agent(struct doctor *doctor)
{
    tl_agent *agent;
    tl_agent_info info;
    if (tl_agent_create(DOCTOR_NAME, NULL, 0, &agent) ||
        tl_agent_describe(agent, &info, sizeof info)) {
        add_finding(doctor, "agent", FAILED, "%s", tl_last_error());
        return;
    }
    add_finding(doctor, "copy kernel", OK, "%s", info.copy_kernel);
    tl_transport_info transport;
    bool has_rdma = false;
    for (size_t i = 0; !tl_agent_transport(agent, i, &transport, sizeof transport); i++) {
        add_finding(doctor, transport.name, transport.listening ? OK : OFF, "%s%s",
                    transport.listening ? "listening on " : "", transport.detail);
        if (transport.listening)
            self_test(doctor, transport.name);
        has_rdma |= transport.listening && strcmp(transport.name, "shm") != 0 &&
                    strcmp(transport.name, "tcp") != 0;
    }
    struct nics nics;
    if (!has_rdma && nics_find(SYSFS, NULL, &nics) == TL_OK)
        add_finding(doctor, "RDMA", WARNING,
                    "this host has the NIC %s, but other hosts are reached over TCP; see above",
                    nics.at->name);
    else if (!has_rdma && nics.lacks_access)
        add_finding(doctor, "RDMA", WARNING, "%s", tl_last_error());
    check_secret(doctor, agent);
    check_storage(doctor, agent);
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
static void check_nixl_library(struct doctor *doctor, const char *name, bool has_our_package)
{
    static const char folder[] = "$(python -m nixl --library-dir)";
    struct link_map *found = NULL;
    void *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    const char *reason = library ? NULL : dlerror();
    if (library && !dlinfo(library, RTLD_DI_LINKMAP, (void *)&found)) {
        if (dlsym(library, "nx_agent_create"))
            add_finding(doctor, name, OK, "a program gets Towline's, %s", found->l_name);
        else
            add_finding(
                doctor, name, WARNING,
                "a program gets %s, which is not Towline's; put %s first in LD_LIBRARY_PATH",
                found->l_name, folder);
    } else if (reason && strncmp(reason, name, strlen(name)) != 0) {
        add_finding(doctor, name, WARNING, "a program finds one that cannot load: %s", reason);
    } else if (has_our_package) {
        add_finding(
            doctor, name, OFF,
            "only a program that imports nixl gets it; for others, put %s in LD_LIBRARY_PATH",
            folder);
    }
}

static void check_nixl(struct doctor *doctor)
{
    struct origin origin;
    char ours[NAME_MAX], theirs[NAME_MAX];
    if (origin_find(&origin))
        return;
    bool has_ours = find_distribution(&origin, "nixl-*+towline*.dist-info", ours);
    if (find_distribution(&origin, "nixl[-_]cu1[23]-*.dist-info", theirs))
        add_finding(doctor, "nixl", has_ours ? FAILED : WARNING,
                    "clients may import NVIDIA's %s; run `pip uninstall -y nixl nixl-cu12 "
                    "nixl-cu13`, then `pip install ./compat` in Towline's repository",
                    theirs);
    else if (has_ours)
        add_finding(doctor, "nixl", OK, "Towline's %s is installed", ours);
    check_nixl_library(doctor, "libnixl.so", has_ours);
    check_nixl_library(doctor, "libnixl_capi.so", has_ours);
}

static void check_gpu(struct doctor *doctor)
{
    tl_gpu_info gpu;
    tl_status status = tl_gpu_describe(&gpu, sizeof gpu);
    if (status)
        add_finding(doctor, "GPU memory", status == TL_ERR_UNSUPPORTED ? OFF : FAILED, "%s",
                    tl_last_error());
    else
        add_finding(doctor, "GPU memory", OK, "%s %d.%d, with %d GPU(s); %s", gpu.runtime,
                    gpu.major, gpu.minor, gpu.count, gpu.explanation);
}

void check_machine(struct doctor *doctor)
{
    check_system(doctor);
    if (doctor->can_start)
        check_agent(doctor);
    check_plugins(doctor);
    check_gpu(doctor);
    check_nixl(doctor);
}
