#include "platform/nics.h"

#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PORT_ACTIVE 4

/* The verbs character devices. Sysfs lists all of the host's, while a container gets only some. */
struct nodes {
    size_t count;
    struct verbs_node {
        char device[64], name[32];
        int error; /* from opening the node */
    } *at;
};

struct search {
    const char *sysfs;
    struct nodes nodes;
    char passed_over[320]; /* why ports were not taken */
    bool lacks_access;
};

struct port {
    bool exists, is_active, is_real;
    long score;
    tl_nic nic;
    struct nic_place place;
};

static long read_number(const char *folder, const char *file)
{
    char line[64];
    return *system_read_text(folder, file, line, sizeof line) ? strtol(line, NULL, 10) : -1;
}

static bool resolve(const char *folder, const char *link, char resolved[PATH_MAX])
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, link);
    return realpath(path, resolved);
}

static bool has_entries(const char *folder, const char *name)
{
    char pattern[2 * PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/%s/*", folder, name);
    glob_t found = {0};
    bool has_found = !glob(pattern, GLOB_NOSORT, NULL, &found);
    globfree(&found);
    return has_found;
}

static struct nodes try_nodes(const char *sysfs)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/class/infiniband_verbs/uverbs*", sysfs);
    glob_t found = {0};
    struct nodes nodes = {0};
    if (!glob(path, GLOB_NOSORT, NULL, &found))
        nodes.at = calloc(found.gl_pathc, sizeof *nodes.at);
    for (; nodes.at && nodes.count < found.gl_pathc; nodes.count++) {
        const char *folder = found.gl_pathv[nodes.count];
        struct verbs_node *node = &nodes.at[nodes.count];
        system_read_text(folder, "ibdev", node->device, sizeof node->device);
        node->device[strcspn(node->device, "\n")] = '\0';
        snprintf(node->name, sizeof node->name, "%s", strrchr(folder, '/') + 1);
        snprintf(path, sizeof path, "%s/../dev/infiniband/%s", sysfs, node->name);
        int fd = open(path, O_RDWR | O_CLOEXEC);
        node->error = fd < 0 ? errno : 0;
        if (fd >= 0)
            close(fd);
    }
    globfree(&found);
    return nodes;
}

/* Speed comes first. At equal speed EFA and then InfiniBand win, as Ethernet may be the front end.
 * Then a NIC whose interface is in this network namespace wins, as the others are other pods'; and
 * last a physical function, as its virtual ones share its link. */
static long score(const char *device, const char *folder, const tl_nic *nic)
{
    char line[64], resolved[PATH_MAX];
    bool is_infiniband = *system_read_text(folder, "link_layer", line, sizeof line) == 'I';
    long link = nic->kind == TL_NIC_EFA ? 2 : is_infiniband;
    return (long)nic->gbits << 4 | link << 2 | has_entries(device, "device/net") << 1 |
           !resolve(device, "device/physfn", resolved);
}

static struct port inspect(const char *sysfs, const char *name, unsigned number)
{
    char device[PATH_MAX], folder[PATH_MAX + 32], resolved[PATH_MAX], line[64];
    snprintf(device, sizeof device, "%s/class/infiniband/%s", sysfs, name);
    snprintf(folder, sizeof folder, "%s/ports/%u", device, number);
    long state = read_number(folder, "state"), rate = read_number(folder, "rate");
    bool has_driver = resolve(device, "device/driver", resolved);
    bool is_efa = has_driver && !strcmp(strrchr(resolved, '/'), "/efa");
    /* Soft-RoCE and Soft-iWARP name the interface that they run on as their parent. */
    struct port port = {.exists = state >= 0,
                        .is_active = state == PORT_ACTIVE,
                        .is_real =
                            has_driver && !*system_read_text(device, "parent", line, sizeof line),
                        .nic = {is_efa ? TL_NIC_EFA : TL_NIC_VERBS, .port = number,
                                .gbits = (unsigned)MAX(rate, 0)},
                        .place.numa_node = (int)read_number(device, "device/numa_node")};
    snprintf(port.nic.name, sizeof port.nic.name, "%.63s", name);
    if (resolve(device, "device", resolved))
        snprintf(port.place.path, sizeof port.place.path, "%.255s", resolved);
    port.score = score(device, folder, &port.nic);
    return port;
}

#define PASS_OVER(search, ...) \
    (text_append((search)->passed_over, sizeof(search)->passed_over, __VA_ARGS__), false)

static bool is_usable(struct search *search, const struct port *port)
{
    const char *name = port->nic.name;
    if (!port->is_active)
        return PASS_OVER(search, "; %s:%u is down", name, port->nic.port);
    for (size_t i = 0; i < search->nodes.count; i++) {
        const struct verbs_node *node = &search->nodes.at[i];
        if (strcmp(node->device, name) != 0)
            continue;
        errno = node->error;
        search->lacks_access |= node->error != 0;
        return !node->error ||
               PASS_OVER(search, "; %s needs access to /dev/infiniband/%s (%m)", name, node->name);
    }
    return PASS_OVER(search, "; %s has no verbs device, so load the module ib_uverbs", name);
}

static void add(struct nics *nics, const struct port *port)
{
    nics->at[nics->count] = port->nic;
    nics->places[nics->count++] = port->place;
}

static tl_status find_fastest(struct search *search, struct nics *nics)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/class/infiniband", search->sysfs);
    struct dirent **names = NULL;
    int count = scandir(folder, &names, NULL, versionsort);
    long best = 0;
    for (int i = 0; i < count; free(names[i++])) {
        const char *name = names[i]->d_name;
        for (unsigned number = 1; *name != '.' && number <= UINT8_MAX; number++) {
            struct port port = inspect(search->sysfs, name, number);
            if (!port.exists)
                break;
            if (!port.is_real) {
                (void)PASS_OVER(search, "; %s:%u is software, so only `rdma_devices` chooses it",
                                name, number);
            } else if (is_usable(search, &port) && port.score >= best) {
                if (port.score > best)
                    nics->count = nics->left_out = 0;
                best = port.score;
                if (nics->count < TL_MAX_NICS)
                    add(nics, &port);
                else
                    nics->left_out++;
            }
        }
    }
    free(names);
    return nics->count
               ? TL_OK
               : FAIL(TL_ERR_UNSUPPORTED, "this host has no RDMA NIC%s", search->passed_over);
}

static tl_status add_interface(const char *name, struct nics *nics)
{
    if (!if_nametoindex(name))
        return FAIL(TL_ERR_INVALID, "there is no interface '%s'", name);
    struct port port = {.nic.kind = TL_NIC_TCP, .place.numa_node = -1};
    snprintf(port.nic.name, sizeof port.nic.name, "%s", name);
    add(nics, &port);
    return TL_OK;
}

/* Adds one item of `rdma_devices`, unless its port is down or its device does not open. */
static tl_status add_chosen(struct search *search, char *item, struct nics *nics)
{
    char *suffix = strchr(item, ':');
    if (suffix)
        *suffix++ = '\0';
    if (nics->count == TL_MAX_NICS)
        return FAIL(TL_ERR_INVALID, "an agent uses at most %d NICs", TL_MAX_NICS);
    if (!strcasecmp(item, "tcp"))
        return add_interface(suffix ?: "lo", nics);
    uint64_t number = 1;
    if (suffix && text_to_integer(suffix, 1, UINT8_MAX, &number))
        return FAIL(TL_ERR_INVALID, "the port of '%s': %s", item, tl_last_error());
    struct port port = inspect(search->sysfs, item, (unsigned)number);
    if (!port.exists)
        return FAIL(TL_ERR_INVALID,
                    "there is no RDMA device '%s' with a port %u; see %s/class/infiniband", item,
                    (unsigned)number, search->sysfs);
    if (is_usable(search, &port))
        add(nics, &port);
    return TL_OK;
}

static tl_status find_chosen(struct search *search, const char *chosen, struct nics *nics)
{
    tl_status status = TL_OK;
    char item[sizeof nics->at->name];
    for (const char *rest = chosen; !status && text_next_item(&rest, item, sizeof item);) {
        status = add_chosen(search, item, nics);
        if (!status && nics->count && nics->at[nics->count - 1].kind != nics->at->kind)
            status = FAIL(TL_ERR_INVALID, "'%s' and '%s' are of different kinds", nics->at->name,
                          nics->at[nics->count - 1].name);
    }
    if (!status && !nics->count)
        status =
            FAIL(TL_ERR_UNSUPPORTED, "no port of '%s' can be used%s", chosen, search->passed_over);
    return status ? FAIL(status, "`rdma_devices` (TOWLINE_RDMA_DEVICES): %s", tl_last_error())
                  : TL_OK;
}

tl_status nics_find(const char *sysfs, const char *chosen, struct nics *nics)
{
    struct search search = {sysfs, try_nodes(sysfs)};
    nics->count = nics->left_out = 0;
    tl_status status = chosen ? find_chosen(&search, chosen, nics) : find_fastest(&search, nics);
    free(search.nodes.at);
    nics->lacks_access = search.lacks_access;
    return status;
}

static unsigned shared_bridges(const char *a, const char *b)
{
    unsigned count = 0;
    for (; *a && *a == *b; a++, b++)
        count += *a == '/';
    return count;
}

static uint32_t nearest(const struct nics *nics, int numa_node, const char *path)
{
    uint32_t mask = 0;
    unsigned best = 0;
    for (size_t i = 0; i < nics->count; i++) {
        unsigned closeness = 2 * shared_bridges(path, nics->places[i].path) +
                             (numa_node >= 0 && numa_node == nics->places[i].numa_node);
        if (closeness > best)
            mask = 0;
        best = MAX(best, closeness);
        mask |= (uint32_t)(closeness == best) << i;
    }
    return mask;
}

uint32_t nics_near_node(const struct nics *nics, int numa_node)
{
    return nearest(nics, numa_node, "");
}

uint32_t nics_near_device(const struct nics *nics, const char *sysfs, const char *bus_id)
{
    char link[PATH_MAX], path[PATH_MAX];
    snprintf(link, sizeof link, "%s/bus/pci/devices/%s", sysfs, bus_id);
    return nearest(nics, (int)read_number(link, "numa_node"), realpath(link, path) ? path : "");
}

int numa_node_of(uint64_t address)
{
    int node;
    return syscall(SYS_get_mempolicy, &node, NULL, 0UL, address, MPOL_F_NODE | MPOL_F_ADDR) ? -1
                                                                                            : node;
}
