#include "platform/nics.h"

#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <dirent.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_PORTS 4
#define PORT_ACTIVE 4

struct port {
    bool exists, is_active, is_real;
    long score; /* its speed; at equal speed InfiniBand wins, as Ethernet may be the front end */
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

/* Describes a port in the next entry of `nics`, without adding to its count. */
static struct port inspect(const char *sysfs, const char *name, unsigned number, struct nics *nics)
{
    char device[PATH_MAX], folder[PATH_MAX + 32], resolved[PATH_MAX], line[64];
    snprintf(device, sizeof device, "%s/class/infiniband/%s", sysfs, name);
    snprintf(folder, sizeof folder, "%s/ports/%u", device, number);
    long state = read_number(folder, "state");
    bool has_driver = resolve(device, "device/driver", resolved);
    tl_nic *nic = &nics->at[nics->count];
    nic->kind = has_driver && !strcmp(strrchr(resolved, '/'), "/efa") ? TL_NIC_EFA : TL_NIC_VERBS;
    nic->port = number;
    snprintf(nic->name, sizeof nic->name, "%.63s", name);
    nics->places[nics->count].numa_node = (int)read_number(device, "device/numa_node");
    snprintf(nics->places[nics->count].path, sizeof nics->places->path, "%.255s",
             resolve(device, "device", resolved) ? resolved : "");
    bool is_infiniband = *system_read_text(folder, "link_layer", line, sizeof line) == 'I';
    /* Soft-RoCE and Soft-iWARP name the interface that they run on as their parent. */
    return (struct port){.exists = state >= 0,
                         .is_active = state == PORT_ACTIVE,
                         .is_real =
                             has_driver && !*system_read_text(device, "parent", line, sizeof line),
                         .score = 2 * MAX(read_number(folder, "rate"), 0) + is_infiniband};
}

static tl_status find_fastest(const char *sysfs, struct nics *nics)
{
    char folder[PATH_MAX], passed_over[256] = "";
    snprintf(folder, sizeof folder, "%s/class/infiniband", sysfs);
    struct dirent **names = NULL;
    int count = scandir(folder, &names, NULL, alphasort);
    long best = 0;
    for (int i = 0; i < count; free(names[i++])) {
        const char *name = names[i]->d_name;
        for (unsigned number = 1; *name != '.' && number <= MAX_PORTS; number++) {
            struct port port = {0};
            if (nics->count == TL_MAX_NICS || !(port = inspect(sysfs, name, number, nics)).exists)
                break;
            if (!port.is_real || !port.is_active) {
                text_append(passed_over, sizeof passed_over, "; %s:%u is %s", name, number,
                            port.is_real ? "down" : "software, so only `rdma_devices` chooses it");
            } else if (port.score > best && nics->count) {
                nics->count = 0;
                number--; /* again, as the first of a faster kind */
            } else if (port.score >= best) {
                best = port.score;
                nics->count++;
            }
        }
    }
    free(names);
    return nics->count ? TL_OK
                       : FAIL(TL_ERR_UNSUPPORTED, "this host has no RDMA NIC%s", passed_over);
}

static tl_status add_interface(const char *name, struct nics *nics)
{
    if (!if_nametoindex(name))
        return FAIL(TL_ERR_INVALID, "there is no interface '%s'", name);
    nics->at[nics->count] = (tl_nic){.kind = TL_NIC_TCP};
    snprintf(nics->at[nics->count].name, sizeof nics->at->name, "%s", name);
    nics->places[nics->count].path[0] = '\0';
    nics->places[nics->count++].numa_node = -1;
    return TL_OK;
}

/* Adds one item of `rdma_devices`, unless its port is down. */
static tl_status add_chosen(const char *sysfs, char *item, struct nics *nics)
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
    struct port port = inspect(sysfs, item, (unsigned)number, nics);
    if (!port.exists)
        return FAIL(TL_ERR_INVALID,
                    "there is no RDMA device '%s' with a port %u; see %s/class/infiniband", item,
                    (unsigned)number, sysfs);
    nics->count += port.is_active;
    return TL_OK;
}

tl_status nics_find(const char *sysfs, const char *chosen, struct nics *nics)
{
    nics->count = 0;
    if (!chosen)
        return find_fastest(sysfs, nics);
    tl_status status = TL_OK;
    char item[sizeof nics->at->name];
    for (const char *rest = chosen; !status && text_next_item(&rest, item, sizeof item);) {
        status = add_chosen(sysfs, item, nics);
        if (!status && nics->count && nics->at[nics->count - 1].kind != nics->at->kind)
            status = FAIL(TL_ERR_INVALID, "'%s' and '%s' are of different kinds", nics->at->name,
                          nics->at[nics->count - 1].name);
    }
    if (!status && !nics->count)
        status = FAIL(TL_ERR_UNSUPPORTED, "no port of '%s' is up", chosen);
    return status ? FAIL(status, "`rdma_devices` (TOWLINE_RDMA_DEVICES): %s", tl_last_error())
                  : TL_OK;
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
