/* Timing real transfers over one transport.
 *
 * Another doctor's scratch region is read, checked and written. Of any other peer, host memory is
 * only read, and the bytes are thrown away.
 */
#include "doctor/peer.h"
#include "platform/text.h"
#include "runner/pool.h"

#define FIRST_SIZE (64 * KIB)
#define MOVING_TIME (200 * MILLISECOND)
#define FULL_SIZE_ROUNDS 3

struct rig {
    tl_agent *agent;
    tl_peer *peer;
    struct pool ours;
    tl_region_info theirs; /* with a size of 0 if there is nothing to read */
    bool is_scratch;
    const char *transport; /* of the latest transfer */
};

tl_status visit_start_agent(const struct visit *visit, const char *transports, tl_agent **agent)
{
    char timeout[32];
    snprintf(timeout, sizeof timeout, "%ldms", (long)(visit->doctor->timeout / MILLISECOND));
    /* A direct read would have a live agent pin its region. */
    bool spares_peer =
        visit->peer && strncmp(tl_peer_name(visit->peer), DOCTOR_NAME, strlen(DOCTOR_NAME)) != 0;
    const tl_option options[] = {{"transports", transports},
                                 {"stall_timeout", timeout},
                                 {"rdma_direct", spares_peer ? "off" : ""}};
    return tl_agent_create(DOCTOR_NAME, options, COUNT_OF(options), agent);
}

/* Takes the peer's largest region in host memory. */
static tl_status choose_region(struct rig *rig)
{
    size_t count = 0;
    tl_status status = tl_region_list(rig->peer, NULL, sizeof(tl_region_info), 0, &count);
    tl_region_info *regions = status ? NULL : calloc(count + 1, sizeof *regions);
    if (!regions)
        return status ?: FAIL_NO_MEMORY("the peer's regions");
    status = tl_region_list(rig->peer, regions, sizeof *regions, count, &count);
    for (size_t i = 0; i < count && !status; i++) {
        if (TL_REGION_GPU(regions[i].flags) < 0 && regions[i].size > rig->theirs.size &&
            regions[i].size >= FIRST_SIZE)
            rig->theirs = regions[i];
    }
    free(regions);
    rig->is_scratch = !strncmp(tl_peer_name(rig->peer), DOCTOR_NAME, strlen(DOCTOR_NAME)) &&
                      !strcmp(rig->theirs.name, SCRATCH_NAME);
    return status;
}

/* Moves the first `size` bytes. With 0, it makes a round trip that names no region. */
static tl_status move(struct rig *rig, uint64_t size, bool is_write, int64_t *duration)
{
    assert(!is_write || rig->is_scratch);
    tl_run run = {0, size, size, 1};
    tl_layout *ours = NULL, *theirs = NULL;
    tl_transfer *transfer = NULL;
    tl_transfer_info info = {0};
    tl_status status =
        tl_layout_create(tl_agent_self(rig->agent), size ? rig->ours.region : TL_BY_ADDRESS, &run,
                         size > 0, &ours)
            ?: tl_layout_create(rig->peer, size ? rig->theirs.id : TL_BY_ADDRESS, &run, size > 0,
                                &theirs);
    if (!status)
        status = tl_transfer_create(is_write ? ours : theirs, is_write ? theirs : ours, &transfer)
                     ?: tl_transfer_post(transfer);
    if (!status)
        status = tl_transfer_wait(transfer, TL_FOREVER)
                     ?: tl_transfer_describe(transfer, &info, sizeof info);
    rig->transport = info.transport;
    *duration = info.duration;
    tl_transfer_release(transfer);
    tl_layout_release(ours);
    tl_layout_release(theirs);
    return status;
}

static tl_status round_trip(void *rig)
{
    return move(rig, 0, false, &(int64_t){0});
}

/* The size doubles, so that a slow link is not given much. Gives the best rate, and lowers `*limit`
 * to the largest size that was moved. */
static tl_status time_moving(struct rig *rig, bool is_write, uint64_t *limit, double *best)
{
    uint64_t size = FIRST_SIZE / 2;
    int64_t spent = 0, duration = 0;
    for (int full_rounds = 0; spent < MOVING_TIME && full_rounds < FULL_SIZE_ROUNDS;
         spent += duration) {
        size = MIN(2 * size, *limit);
        if (!is_write)
            memset(rig->ours.bytes, 0, size);
        tl_status status = move(rig, size, is_write, &duration);
        if (status)
            return status;
        if (rig->is_scratch && !is_write && !pool_matches(&rig->ours, 0, rig->ours.bytes, size))
            return FAIL(TL_ERR_PROTOCOL, "a read brought WRONG BYTES");
        /* A short transfer may have fitted in a buffer or a cache. */
        *best = MAX(full_rounds ? *best : 0, (double)size / clock_seconds(duration));
        full_rounds += size == *limit;
    }
    *limit = size;
    return TL_OK;
}

static tl_status time_bandwidth(struct rig *rig, char *detail, size_t capacity)
{
    char text[FIGURE_SIZE];
    double rate = 0;
    uint64_t size = rig->ours.size = MIN(rig->theirs.size, SCRATCH_SIZE);
    if (!size) {
        text_append(detail, capacity, "; the peer has no host memory to time reads with");
        return TL_OK;
    }
    tl_status status =
        pool_allocate(&rig->ours, rig->agent) ?: time_moving(rig, false, &size, &rate);
    if (!rig->is_scratch && (status == TL_ERR_STALE || status == TL_ERR_IO)) {
        text_append(detail, capacity, "; the region that was to time reads has gone");
        return TL_OK;
    }
    text_append(detail, capacity, ", reads %s", format_rate(rate, text));
    if (status || !rig->is_scratch)
        return status;
    /* The bytes that go back are the region's own, so doctors can share it. */
    status = time_moving(rig, true, &size, &rate);
    text_append(detail, capacity, ", writes %s; every byte is right", format_rate(rate, text));
    return status ?: time_moving(rig, false, &size, &rate);
}

/* An agent that may use only RDMA still has TCP, for its control traffic. */
static tl_status check_link(struct rig *rig, const char *transport)
{
    tl_peer_info info = {0};
    tl_status status = round_trip(rig);
    if (tl_peer_describe(rig->peer, &info, sizeof info) ||
        (!status && !strcmp(info.transport ?: "", transport)))
        return status;
    /* The explanation lists each transport as "NAME: reason", and in parentheses after a failure.
     */
    char label[32], *end = strchr(info.explanation, '\0');
    snprintf(label, sizeof label, "%s: ", transport);
    const char *own = strstr(info.explanation, label);
    if (!own)
        return status
                   ?: FAIL(TL_ERR_UNREACHABLE,
                           "the peer does not offer it, or has another kind of NIC");
    if (status && end[-1] == ')')
        end[-1] = '\0';
    return FAIL(status ?: TL_ERR_UNREACHABLE, "%s", own + strlen(label));
}

bool visit_transport(const struct visit *visit, const char *transport, enum state if_lost)
{
    struct rig rig = {.ours.seed = SCRATCH_SEED};
    char detail[TL_MAX_MESSAGE + 1] = "", text[FIGURE_SIZE];
    int64_t median = 0;
    tl_status status =
        visit_start_agent(visit, transport, &rig.agent) ?: visit_load(visit, rig.agent, &rig.peer);
    if (!status)
        status = choose_region(&rig) ?: check_link(&rig, transport) ?: time_round_trips(round_trip, &rig, &median);
    if (!status) {
        text_append(detail, sizeof detail, "round trip %s", format_time(median, text));
        status = time_bandwidth(&rig, detail, sizeof detail);
    }
    if (status)
        snprintf(detail, sizeof detail, "%s", tl_last_error());
    add_finding(visit->doctor, transport, status ? if_lost : OK, "%s", detail);
    tl_peer_release(rig.peer);
    tl_agent_release(rig.agent);
    pool_free(&rig.ours);
    error_set("%s", detail);
    return !status;
}
