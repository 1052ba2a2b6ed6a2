#include "side.h"

#include <stdio.h>
#include <string.h>

const struct path paths[PATH_COUNT] = {
    {"shm", "shm", false}, {"shm-alloc", "shm", true},        {"tcp", "tcp", false},
    {"ucx", "ucx", false}, {"libfabric", "libfabric", false},
};

tl_status side_create_agent(const char *name, const tl_option *options, size_t count, bool is_local,
                            tl_agent **agent)
{
    /* Ports and addresses from the environment suit one agent on a host, not two. */
    enum { LOCAL = 4 };
    tl_option all[LOCAL + 4] = {
        {"interfaces", "lo"}, {"tcp_port", "0"}, {"advertise", ""}, {"metrics", "off"}};
    size_t first = is_local ? LOCAL : 0;
    memcpy(all + first, options, count * sizeof *options);
    return tl_agent_create(name, all, first + count, agent);
}

tl_status side_create(struct side *side, const struct side_plan *plan)
{
    *side = (struct side){0};
    char name[32] = "bench", streams[16];
    if (plan->number)
        snprintf(name, sizeof name, "partner-%u", plan->number);
    snprintf(streams, sizeof streams, "%u", plan->streams);
    tl_option options[] = {{"transports", plan->path->transport}, {"streams", streams}};
    tl_status status =
        side_create_agent(name, options, plan->streams ? 2 : 1, plan->is_local, &side->agent);
    if (!status)
        status = pool_create(&side->pool, plan->pool_size, plan->number ? PARTNER_SEED : OUR_SEED,
                             plan->path->shareable);
    if (!status)
        status = tl_register(side->agent, side->pool.bytes, plan->pool_size, 0, POOL_NAME,
                             &side->region);
    return status;
}

void side_destroy(struct side *side)
{
    tl_agent_release(side->agent);
    pool_destroy(&side->pool);
    side->agent = NULL;
}

tl_status move_layouts(tl_layout *from, tl_layout *to)
{
    tl_transfer *transfer = NULL;
    tl_status status = tl_transfer_create(from, to, &transfer);
    if (!status)
        status = tl_transfer_post(transfer);
    if (!status)
        status = tl_transfer_wait(transfer, TL_FOREVER);
    tl_transfer_release(transfer);
    return status;
}
