/* The target's side of requests for its GPU memory. Each becomes one of the lane's jobs, so that
 * the GPU works on some while the stream carries others, and they are answered in order. */
#pragma once

#include "net/lane.h"

static inline bool frame_needs_job(const struct frame *frame)
{
    bool is_request = frame->type == FRAME_READ || frame->type == FRAME_WRITE;
    return is_request && (frame->flags & FRAME_GPU);
}

/* Like a role's `frame_arrived`. May drop the lock. */
const char *serve_arrived(struct lane *lane, const struct frame *frame, struct reader *body);

/* Like a role's `frame_received`. May drop the lock. */
void serve_received(struct lane *lane, const struct frame *frame);

void serve_job_done(struct lane *lane, struct gpu_job *job);

static inline bool serve_has_answer(const struct lane *lane)
{
    return lane->gpu.jobs && lane->gpu.jobs->state == JOB_DONE;
}

void serve_answer(struct lane *lane, const char *peer);
