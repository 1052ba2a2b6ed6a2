#include "ep/cpu/tuner.h"

#include "platform/util.h"

#define TRIALS 4u         /* the best way so far, then that with each choice reversed */
#define TRIAL_CALLS 6u    /* the calls before the first trial are as many, and touch fresh pages */
#define SETTLING_CALLS 2u /* of a trial, which find the caches as the last way left them */
#define MARGIN 0.97

/* The least cost counts, because losing the core only ever adds to one. */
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
    if (tuner->way == tuner->best || has_won(tuner)) {
        tuner->best = tuner->way;
        memcpy(tuner->best_costs, tuner->costs, sizeof tuner->costs);
    }
    memset(tuner->costs, 0, sizeof tuner->costs);
}

void tuner_begin_call(struct tuner *tuner, bool is_combine)
{
    if (tuner->is_timed)
        end_call(tuner);
    unsigned call = tuner->calls++ % TUNER_PERIOD, trial = call / TRIAL_CALLS;
    if (tuner->is_timed && call % TRIAL_CALLS == 0)
        end_trial(tuner);
    bool is_trial = trial >= 1 && trial <= TRIALS;
    tuner->way = tuner->best ^ (is_trial && trial > 1 ? 1u << (trial - 2) : 0);
    tuner->is_timed = is_trial && call % TRIAL_CALLS >= SETTLING_CALLS;
    tuner->is_combine = is_combine;
}
