/* The executor for an agent's copies within one GPU, and between a GPU and host memory that the
 * caller has pinned. The GPU reaches both sides in place, so no lane or buffer is involved. */
#pragma once

#include "gpu/job.h"

struct local_copier {
    struct executor executor;
    struct gpus *gpus;
    tl_transfer *queue;
    struct local_task *task; /* made on first use */
};

void local_copier_init(struct local_copier *copier, struct gpus *gpus);
