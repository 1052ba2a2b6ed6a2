/* The one header through which discovery, metrics, experts and weights use an agent, beside the
 * public ones. Every call here is made without the lock, unless it says otherwise. */
#pragma once

#include "exec/call/call.h"
#include "gpu/borrower.h"
#include "loop/context.h"
#include "transfer/counters.h"

struct executor;

/* tl_agent_create(). `start_services` runs last, and its failure is the agent's. */
tl_status agent_create_with(const char *name, const tl_option *options, size_t option_count,
                            tl_status (*start_services)(tl_agent *agent), tl_agent **agent);

/* For the agent's name, options, log, cores and reference count. */
struct context *agent_context(tl_agent *agent);
/* Fails in a forked child. */
tl_status agent_check_ours(tl_agent *agent);
/* Fails there too, and once the agent is closing. */
tl_status agent_check_open(tl_agent *agent);

/* Offers the agent's later transfers to this executor first. It has to outlive the agent. */
void agent_add_executor(tl_agent *agent, struct executor *executor);

/* ---- Services: each has a thread that calls into the agent, and stops before the agent does ----
 */

struct service {
    void (*stop)(struct service *service); /* called once it is off the agent's list */
    const char *activity; /* such as "listens", if an agent may have only one of its kind */
    uint16_t port;
    struct service *next;
};

/* Fails if the agent is closing, or has the one service of that kind that it may. */
tl_status agent_check_service(tl_agent *agent, const struct service *service);
tl_status agent_add_service(tl_agent *agent, struct service *service);
/* False if the agent is stopping the service, or has done so. */
bool agent_remove_service(tl_agent *agent, struct service *service);
/* Gives the port of the service that has that `stop`, or 0 if there is none. */
tl_status agent_service_port(tl_agent *agent, void (*stop)(struct service *), uint16_t *port);

/* Where an agent's callees are listed, under its lock. */
struct callees *agent_callees(tl_agent *agent);

/* ---- Regions ---- */

/* tl_register_many(), for regions that only partial metadata names. `is_file_backed` may be NULL.
 */
tl_status agent_register_unlisted(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                                  size_t count, uint32_t flags, tl_region_id *ids,
                                  bool *is_file_backed);
/* Deregisters each region that is not 0, also while the agent waits for its services to stop. Waits
 * for one frozen peer at most. Errors: TL_ERR_BUSY; the memory must then stay allocated for good.
 */
tl_status agent_deregister_many(tl_agent *agent, const tl_region_id *ids, size_t count);

/* ---- Peers ---- */

const struct contact *agent_contact(const tl_agent *agent);
/* Checks metadata, and gives whose it is. */
tl_status metadata_contact(const void *metadata, size_t size, struct contact *contact);

bool agent_has_peer(const tl_agent *agent, const tl_peer *peer);
bool peer_is_store(const tl_peer *peer);
/* Gives one more handle to release. */
tl_peer *peer_duplicate(tl_peer *peer);

/* As in net/peers.h. */
tl_status agent_add_peer(tl_agent *agent, const void *metadata, size_t size, tl_peer **peer);
tl_status agent_add_unlisted_peer(tl_agent *agent, const void *metadata, size_t size,
                                  tl_peer **peer);
tl_status agent_withdraw_peer(tl_agent *agent, const void *metadata, size_t size);

/* ---- Mapping peers' memory ---- */

/* Whether the region is TL_REGION_FABRIC. */
bool region_has_fabric(tl_peer *owner, tl_region_id region);
/* As borrower_open_to() in exec/gpu/gpu.h. */
tl_status agent_borrow_from(tl_peer *owner, bool has_fabric, int64_t patience,
                            struct borrower **borrower);
/* Whether no peer has that GPU region mapped, by the end of the wait. */
bool agent_has_region_back(tl_agent *agent, tl_region_id region, int64_t patience);
/* Deregisters without waiting for peers to unmap the region, whose pages must never be reused. */
void agent_abandon_region(tl_agent *agent, tl_region_id region);

/* ---- Transfers ---- */

/* Unlike a poll, these three take no lock and do no work. The count grows after each end. */
bool transfer_has_failed(const tl_transfer *transfer);
bool transfer_has_ended(const tl_transfer *transfer);
uint64_t agent_ended_transfers(const tl_agent *agent);

/* Makes a transfer of nothing, to post behind a GPU's stream. */
tl_status agent_create_fence(tl_agent *agent, tl_transfer **transfer);

/* ---- Metrics ---- */

/* Counts and traces a pull of weights that has just ended; `duration` is in nanoseconds. Leaves the
 * thread's last error alone, also on a closed agent. */
void agent_count_pull(tl_agent *agent, tl_status outcome, uint64_t bytes, int64_t duration);

tl_status agent_totals(tl_agent *agent, struct totals *totals);
