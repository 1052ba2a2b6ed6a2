#include "ep/cpu/tuner.h"

#include "platform/util.h"

#define TRIALS 4u         /* the best strategy so far, then each of its flags flipped */
#define TRIAL_CALLS 6u    /* as many untimed calls come first, to touch fresh pages */
#define SETTLING_CALLS 2u /* untimed, while the caches forget the last strategy */
#define ROUND_CALLS 32u   /* rounds begin at multiples of this, on all ranks alike */
#define LEAST_TUNED_SIZE (512 * KIB)
#define MARGIN 0.97

_Static_assert((1 + TRIALS) * TRIAL_CALLS < ROUND_CALLS, "a round ends before the next begins");

/* Keeps the minimum, because preemption only ever adds time. */
static void end_call(struct tuner *tuner)
{
    double *least = &tuner->costs[tuner->is_combine];
    double cost = tuner->work ? (double)tuner->time / (double)tuner->work : 0;
    if (cost && (!*least || cost < *least))
        *least = cost;
    tuner->work = tuner->time = 0;
}

static bool has_won(const struct tuner *tuner)
{
    double cost = 0, best = 0;
    for (size_t kind = 0; kind < COUNT_OF(tuner->costs); kind++) {
        if (tuner->costs[kind] && tuner->best_costs[kind]) {
            cost += tuner->costs[kind];
            best += tuner->best_costs[kind];
        }
    }
    return cost < MARGIN * best;
}

static void end_trial(struct tuner *tuner)
{
    if (tuner->trial_strategy == tuner->on_trial->best || has_won(tuner)) {
        tuner->on_trial->best = tuner->trial_strategy;
        memcpy(tuner->best_costs, tuner->costs, sizeof tuner->costs);
    }
    memset(tuner->costs, 0, sizeof tuner->costs);
}

/* Each class starts at four times the size of the one before. NULL below the first. */
static struct size_class *class_of(struct tuner *tuner, uint64_t size)
{
    struct size_class *found = NULL;
    for (unsigned i = 0; i < SIZE_CLASSES && size >= LEAST_TUNED_SIZE << 2 * i; i++)
        found = &tuner->classes[i];
    return found;
}

/* Trials are numbered from 1. */
static void begin_trial(struct tuner *tuner, unsigned trial)
{
    if (trial > 1)
        end_trial(tuner);
    tuner->trial_strategy = tuner->on_trial->best ^ (trial > 1 ? 1u << (trial - 2) : 0);
    if (trial > TRIALS)
        tuner->on_trial = NULL;
}

void tuner_begin_call(struct tuner *tuner, bool is_combine, uint64_t size)
{
    if (tuner->is_timed)
        end_call(tuner);
    struct size_class *sizes = class_of(tuner, size);
    unsigned period = 1 + tuner->calls / TUNER_PERIOD, call = tuner->calls++ % ROUND_CALLS;
    if (!call && sizes && sizes->tried_in != period) {
        sizes->tried_in = period;
        tuner->on_trial = sizes;
    }
    if (tuner->on_trial && call && call % TRIAL_CALLS == 0)
        begin_trial(tuner, call / TRIAL_CALLS);
    bool is_trial = sizes && sizes == tuner->on_trial && call >= TRIAL_CALLS;
    tuner->strategy = is_trial ? tuner->trial_strategy : sizes ? sizes->best : 0;
    tuner->is_timed = is_trial && call % TRIAL_CALLS >= SETTLING_CALLS;
    tuner->is_combine = is_combine;
}
