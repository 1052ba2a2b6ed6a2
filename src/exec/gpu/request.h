/* The initiator's side of requests whose near memory is on a GPU. Each has one of the lane's jobs.
 *
 *   staged WRITE  the job packs, and is then sent
 *   staged READ   it is sent; its data arrives in the job, which unpacks after the answer
 *   mapped WRITE  the job's list is sent, and the target's GPU copies
 *   mapped READ   the source's regions are sent; after the answer, the job copies
 *
 * Under a lease, only the owner knows where the blocks are. So a mapped READ sends its list too,
 * and gets it back with the sources filled in.
 */
#pragma once

#include "net/lane.h"
#include "net/session.h"

/* Cuts the next request into a job. May drop the lock, and may fail the transfer or do nothing. */
void request_prepare(struct lane *lane, struct session *session, tl_transfer *transfer,
                     uint64_t most_staged);

/* The oldest job that is ready for its frame, or NULL. */
struct gpu_job *request_ready(const struct lane *lane);

/* Whether the job, whose transfer lives, is a mapped READ under a lease. */
bool request_locates(const struct gpu_job *job);

/* Like a role's `frame_arrived`, for the DATA of such a job. */
const char *request_places_arrived(struct lane *lane, struct gpu_job *job,
                                   const struct frame *frame, struct reader *body);

/* Takes the sources from that, and nothing else: the peer has no say in where they go. */
void request_take_places(struct gpu_job *job);

/* Starts the frame of a job whose transfer lives. Returns what it counts for in the window. */
uint32_t request_send(struct lane *lane, struct gpu_job *job);
