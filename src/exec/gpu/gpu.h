/* The executors for transfers whose local memory is on a GPU, and the target's side of requests for
 * GPU memory. Each request is a job of its lane, so the GPU works on some while the stream carries
 * others.
 *
 *   mapped WRITE  the job's list of segments is sent, and the target's GPU copies
 *   mapped READ   the source's regions are sent; after the answer, the job copies
 *   staged WRITE  the job packs into pinned memory, which is then sent
 *   staged READ   the request is sent; its data arrives in the job, which unpacks after the answer
 *
 * Over RDMA, a staged job whose two sides are both on GPUs uses a slot where it can, and its data
 * then goes beside the stream.
 *
 * Between hosts, memory is mapped by fabric handles, and relay.c carries the loans.
 *
 * A transfer that cannot be mapped falls back on RDMA or staging. Under a lease, only the owner
 * knows where the blocks are, so a mapped READ sends its list too, and gets it back with the
 * sources filled in.
 */
#pragma once

#include "exec/gpu/local.h"
#include "net/initiator.h"
#include "rdma/slots.h"

#define LANE_JOBS 8

struct gpu_executor {
    struct local_copier local;
    struct executor mapped, staged;
    struct protocol protocol;
    struct region_observer observer;
    struct net *net;
    struct gpus *gpus;
    struct lender *lenders;
    size_t lender_count;
};

/* Sets up all three executors. */
void gpu_executor_init(struct gpu_executor *gpu, struct net *net, struct gpus *gpus);
struct gpu_executor *gpu_executor_of(const struct net *net);

/* Opens a borrower over the link to a peer, which is up; called without the lock. Over a link that
 * cannot pass descriptors it leaves `borrower` as it is, unless `has_fabric` says that fabric
 * handles are to be had. Errors: TL_ERR_DISCONNECTED. */
tl_status borrower_open_to(tl_peer *owner, bool has_fabric, int64_t patience,
                           struct borrower **borrower);
/* Opens a borrower of the memory at the lane's other end. */
tl_status lane_open_borrower(struct lane *lane, bool is_target, int64_t patience,
                             struct borrower **borrower);

/* Lists a mapped transfer's next request in the job, and issues it; `ahead` is how many bytes the
 * GPU has yet to copy. Drops the lock. False if the transfer has failed meanwhile. */
bool list_request(struct gpu_job *job, tl_transfer *transfer, uint64_t ahead);

/* add.c: makes a transfer that adds to an aligned word of GPU memory. Called without the lock. */
tl_status transfer_create_add(tl_layout *word, uint64_t addend, tl_transfer **transfer);

/* ---- lane_jobs.c ---- */

struct lane_jobs {
    struct lane_extension extension;
    struct gpus *gpus;
    void (*job_done)(struct lane_jobs *jobs, struct gpu_job *job); /* on any thread */
    struct gpu_job *list; /* oldest first; at most LANE_JOBS */
    unsigned count;
    bool is_target;
    struct gpu_worker *importer;         /* runs the mapped jobs; started on first use */
    char staging_reason[MAX_REASON + 1]; /* an initiator's: why mapping last failed */
    bool has_reported_staging;
    int64_t mapping_retry_at; /* an initiator's: after a fabric handle could not be imported */
    int64_t slots_retry_at;   /* an initiator's: after the target had no slot for a WRITE */
};

/* Finds or adds the lane's jobs, and makes sure of a spare job. Drops the lock if there was no
 * spare. */
tl_status lane_jobs_reserve(struct lane *lane, bool is_target, const struct lane_extension_ops *ops,
                            void (*job_done)(struct lane_jobs *, struct gpu_job *));
/* Takes NULL for a lane that has had no job yet. */
bool lane_jobs_have_room(const struct lane_jobs *jobs);
struct gpu_job *lane_jobs_take(struct lane_jobs *jobs, enum job_kind kind);
/* A job that has been refused is done before this returns. */
void lane_jobs_submit(struct lane_jobs *jobs, struct gpu_job *job);
void lane_jobs_release(struct lane_jobs *jobs, struct gpu_job *job);
/* Two calls of their extension. */
bool lane_jobs_are_busy(const struct lane_extension *extension);
void lane_jobs_close(struct lane_extension *extension);

/* ---- request.c and serve.c ---- */

extern const struct payload mapped_payload, staged_payload;
/* Whether an import has failed on the session so lately that another would too. */
bool mapping_has_failed(const struct session *session);
/* Counts a transfer that was staged because mapping failed, and says why, once for each link. */
void report_staging(struct session *session);

extern const struct frame_handler gpu_handlers[];

/* ---- relay.c ---- */

/* Relays between the socket and a lender at the lane's other end. Takes over the socket. */
tl_status relay_open(struct lane *lane, bool is_target, int socket);
/* The handler of FRAME_LOAN and FRAME_LOAN_BACK. */
const char *relay_arrived(struct lane *lane, const struct frame *frame, struct reader *body);

/* ---- lender.c: a lender exports the agent's GPU memory to one borrower, and knows what that has
 * mapped. It outlives the lane that brought its socket, since only the borrower can say that its
 * mappings are gone. ---- */

/* Why a borrower on this host, or on another, may not map the region; or NULL. */
const char *region_unlendable(const struct region *region, bool is_remote);
/* Takes over the socket, which came from a peer and may be anything. */
void lender_open(struct gpu_executor *gpu, int socket, bool is_remote);
/* Asks every borrower to unmap a region that has left the table. */
void lenders_recall(struct gpu_executor *gpu, uint64_t key);
/* Whether no borrower has the region mapped, by the end of that wait. Drops the lock. */
bool lenders_have_back(struct gpu_executor *gpu, uint64_t key, int64_t patience);
/* Waits for the region's borrowers to unmap it. Drops the lock. Errors: TL_ERR_BUSY. */
tl_status lenders_await(struct gpu_executor *gpu, uint64_t key);
/* Recalls everything, and gives the borrowers a moment to unmap it. Drops the lock. */
void lenders_close_all(struct gpu_executor *gpu);
