/* The machine's RDMA NICs, as sysfs shows them. Nothing here loads a library. */
#pragma once

#include <towline/rdma.h>

#define SYSFS "/sys"

struct nics {
    size_t count;
    tl_nic at[TL_MAX_NICS];
    struct nic_place {
        int numa_node;  /* or -1 */
        char path[256]; /* of its PCI device, through every bridge; or "" */
    } places[TL_MAX_NICS];
    size_t left_out;   /* as fast as those taken, and past TL_MAX_NICS */
    bool lacks_access; /* to some NIC that would have been taken; set even on failure */
};

/* `chosen` is the option `rdma_devices`. If that is NULL, finds the fastest ports of real NICs.
 * Either way they are active and of one kind, and their nodes open in the `dev` beside `sysfs`. A
 * NIC that is chosen twice is listed twice. Errors: TL_ERR_INVALID for a bad choice,
 * TL_ERR_UNSUPPORTED if that leaves none. */
tl_status nics_find(const char *sysfs, const char *chosen, struct nics *nics);

/* These two give a bit for each of the nearest NICs; all of them, if nothing is known. */
uint32_t nics_near_node(const struct nics *nics, int numa_node);
uint32_t nics_near_device(const struct nics *nics, const char *sysfs, const char *bus_id);

/* The NUMA node of the page at that address, or -1. */
int numa_node_of(uint64_t address);
