#include "runner/plan.h"

#include "platform/util.h"

const struct path paths[PATH_COUNT] = {
    {"shm", "shm", false}, {"shm-alloc", "shm", true},        {"tcp", "tcp", false},
    {"ucx", "ucx", false}, {"libfabric", "libfabric", false},
};

size_t plan_links(const struct plan *plan)
{
    return MAX(plan->devices[INITIATOR], plan->devices[TARGET]);
}

size_t plan_requests(const struct plan *plan)
{
    return plan_links(plan) * plan_link_requests(plan);
}

size_t plan_processes(const struct plan *plan, enum role role)
{
    if (plan->uses_store)
        return role == INITIATOR;
    return plan->mode == PROCESS_PER_ROLE ? 1 : plan->devices[role];
}

size_t plan_ranks(const struct plan *plan)
{
    return plan_processes(plan, INITIATOR) + plan_processes(plan, TARGET);
}

struct assignment plan_assignment(const struct plan *plan, size_t rank)
{
    size_t initiators = plan_processes(plan, INITIATOR);
    enum role role = rank < initiators ? INITIATOR : TARGET;
    size_t place = role == INITIATOR ? rank : rank - initiators;
    size_t processes = MAX(plan_processes(plan, role), 1);
    size_t devices = plan->devices[role] / processes, links = plan_links(plan) / processes;
    return (struct assignment){role, place * devices, devices, place * links, links};
}

size_t plan_rank_of(const struct plan *plan, enum role role, size_t device)
{
    size_t first = role == INITIATOR ? 0 : plan_processes(plan, INITIATOR);
    return first + device * plan_processes(plan, role) / plan->devices[role];
}

size_t plan_device_of(const struct plan *plan, enum role role, size_t link)
{
    return link * plan->devices[role] / plan_links(plan);
}

static uint64_t last_doubling(uint64_t size, uint64_t most)
{
    while (size <= most / 2)
        size *= 2;
    return size;
}

struct step plan_largest_step(const struct plan *plan)
{
    return (struct step){last_doubling(plan->first_step.block_size, plan->step_limit.block_size),
                         last_doubling(plan->first_step.batch_size, plan->step_limit.batch_size)};
}
