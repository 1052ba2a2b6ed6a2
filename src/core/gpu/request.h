/* The initiator's side of requests whose near memory is on a GPU. Each has one of the lane's jobs.
 *
 *   staged WRITE  the job packs, and is then sent
 *   staged READ   it is sent; its data arrives in the job, which unpacks after the answer
 *   mapped WRITE  the job's list is sent, and the target's GPU copies
 *   mapped READ   the source's regions are sent; after the answer, the job copies
 */
#pragma once

#include "core/lane.h"
#include "core/session.h"

/* Cuts the next request into a job. May drop the lock, and may fail the transfer or do nothing. */
void request_prepare(struct lane *lane, struct session *session, tl_transfer *transfer,
                     uint64_t most_staged);

/* The oldest job that is ready for its frame, or NULL. */
struct gpu_job *request_ready(const struct lane *lane);

/* Starts the frame of a job whose transfer lives. Returns what it counts for in the window. */
uint32_t request_send(struct lane *lane, struct gpu_job *job);
