/* Expert parallelism's kernels. Unlike the others, these are the real source, on the emulation. */
#include "emulation/emulation.h"
#include "ep/gpu/machine.h"
#include "ep/steps/bulk.h"
#include "ep/steps/low_latency.h"
#include "model.h"

#include <string.h>

#define STEP(name, ...)                                  \
    static void run_##name(void *call)                   \
    {                                                    \
        EP_RUN_STEP(name, (const struct ep_call *)call); \
    }
EP_STEPS(STEP)

#define ENTRY(name, ...) {"towline_ep_" #name, run_##name},
static const struct step {
    const char *name;
    void (*run)(void *call);
} steps[] = {EP_STEPS(ENTRY)};

const void *model_find_step(const char *name)
{
    for (size_t i = 0; i < EP_STEP_COUNT; i++) {
        if (!strcmp(name, steps[i].name))
            return &steps[i];
    }
    return NULL;
}

bool model_is_step(const void *kernel)
{
    return (uintptr_t)kernel - (uintptr_t)steps < sizeof steps;
}

int model_launch_step(const void *kernel, unsigned blocks, unsigned threads, void *stream,
                      const void *call)
{
    EXPECT(threads % EP_THREADS == 0 && threads <= EP_MOST_THREADS, RESULT_INVALID_VALUE);
    void *copy = memcpy(model_allocate(sizeof(struct ep_call)), call, sizeof(struct ep_call));
    return model_post(stream, (struct work){WORK_STEP, .to = (uintptr_t)kernel, .value = blocks,
                                            .payload = copy});
}

/* Steps work on any grid, and each thread here is a host's. */
void model_run_step(const struct work *work)
{
    const struct step *step = (const struct step *)(uintptr_t)work->to;
    struct grid grid = {work->value < 2 ? 1 : 2, 64, model_pose().is_hip ? 64 : 32};
    emulate(grid, step->run, work->payload);
}
