#include "injection/flows.h"

#include "platform/error.h"
#include "support/node.h"

#include <pthread.h>
#include <stdatomic.h>
#include <towline/metrics.h>
#include <towline/weights.h>

#define MEMORY_SIZE (2 * (MARGIN + BYTES))
#define TRY(call) (status = status ?: (call))

static const uint8_t zeros[MARGIN];

static uint8_t *area(const struct side *side, size_t number)
{
    return side->memory + MARGIN + number * BYTES;
}

static tl_status open_side(const struct world *world, struct side *side)
{
    static uint8_t plain[2][MEMORY_SIZE];
    /* A message that is lost must not take long to become an error. */
    const tl_option options[] = {{"transports", world->transport},
                                 {"interfaces", "lo"},
                                 {"log", "off"},
                                 {"streams", "2"},
                                 {"stall_timeout", "1s"},
                                 {"secret", "a-secret-for-this-test"},
                                 {"encrypt", "on"}};
    tl_status status = TL_OK;
    if (!side->agent)
        TRY(tl_agent_create(side->name, options, world->encrypts ? 7 : 5, &side->agent));
    if (!side->memory && world->shares)
        TRY(tl_memory_alloc(MEMORY_SIZE, (void **)&side->memory));
    else if (!side->memory)
        side->memory = plain[side == &world->far];
    if (!side->region)
        TRY(tl_register(side->agent, area(side, 0), 2 * BYTES, 0, "pool", &side->region));
    return status;
}

static tl_status open_both(struct world *world)
{
    tl_status status = open_side(world, &world->near) ?: open_side(world, &world->far);
    if (!status)
        fill_pattern(area(&world->near, 0), BYTES, random_next());
    return status;
}

void world_close(struct world *world)
{
    for (struct side *side = &world->near; side <= &world->far; side++) {
        tl_ep_release(side->ep);
        tl_agent_release(side->agent);
        if (side->memory) {
            assert_same_bytes(side->memory, zeros, MARGIN);
            assert_same_bytes(area(side, 2), zeros, MARGIN);
        }
        if (world->shares)
            assert_ok(tl_memory_free(side->memory));
        *side = (struct side){side->name};
    }
}

/* The blocks of an area: last first, but in a file in order, where each would take its own call. */
static tl_status blocks_of(tl_peer *owner, tl_region_id region, size_t number, tl_layout **layout)
{
    uint16_t order[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        order[i] = (uint16_t)(strncmp(tl_peer_name(owner) ?: "", "file", 4) ? BLOCKS - 1 - i : i);
    tl_layout *all = NULL;
    tl_run run = {number * BYTES, BLOCK, BLOCK, BLOCKS};
    tl_status status = tl_layout_create(owner, region, &run, 1, &all);
    TRY(tl_layout_select(all, order, BLOCKS, TL_UINT16, layout));
    tl_layout_release(all);
    return status;
}

static tl_status move(tl_agent *agent, tl_layout *from, tl_layout *to, const char *message)
{
    tl_transfer *transfer = NULL;
    tl_queue *queue = NULL;
    tl_status status = tl_transfer_create(from, to, &transfer);
    if (message)
        TRY(tl_transfer_set_notification(transfer, message, strlen(message)));
    TRY(tl_transfer_set_deadline(transfer, 2 * PATIENCE));
    TRY(tl_queue_create(agent, &queue));
    TRY(tl_transfer_post(transfer));
    TRY(tl_queue_watch(queue, transfer, 1));
    TRY(tl_transfer_wait(transfer, PATIENCE));
    require(status != TL_PENDING);
    tl_transfer_release(transfer);
    tl_queue_release(queue);
    return status;
}

/* Writes our first area to the other's, and reads that back into our second. */
static tl_status round_trip(struct side *side, tl_peer *other, tl_region_id region,
                            const char *message)
{
    tl_peer *self = tl_agent_self(side->agent);
    tl_layout *out = NULL, *there = NULL, *back = NULL;
    tl_status status = blocks_of(self, side->region, 0, &out);
    TRY(blocks_of(other, region, 0, &there));
    TRY(blocks_of(self, side->region, 1, &back));
    TRY(move(side->agent, out, there, message));
    TRY(move(side->agent, there, back, NULL));
    if (!status)
        assert_same_bytes(area(side, 1), area(side, 0), BYTES);
    memset(area(side, 1), 0, BYTES);
    TRY(move(side->agent, out, back, NULL));
    if (!status)
        assert_same_bytes(area(side, 1), area(side, 0), BYTES);
    tl_layout_release(out);
    tl_layout_release(there);
    tl_layout_release(back);
    return status;
}

static tl_status introduce(const struct side *known, const struct side *to, tl_peer **peer)
{
    void *metadata = NULL;
    size_t size;
    tl_status status = tl_metadata_export(known->agent, &metadata, &size);
    TRY(tl_peer_add(to->agent, metadata, size, peer));
    free(metadata);
    return status;
}

tl_status transfers_flow(struct world *world)
{
    tl_peer *far = NULL;
    tl_notification *taken = NULL;
    char *text = NULL;
    size_t count;
    tl_status status = open_both(world);
    TRY(introduce(&world->far, &world->near, &far));
    TRY(round_trip(&world->near, far, world->far.region, "written"));
    TRY(tl_notification_take(world->far.agent, 0, &taken, 1, &count));
    require(status != TL_PENDING && (status || !memcmp(taken->message, "written", taken->size)));
    TRY(tl_metrics_text(world->near.agent, 0, &text));
    free(text);
    tl_notification_release(taken);
    tl_peer_release(far);
    return status;
}

/* Writes under a lease, reads the two halves of each block back in a group, and uses the lease up.
 */
tl_status leases_flow(struct world *world)
{
    struct side *near = &world->near;
    tl_peer *far = NULL;
    tl_lease *lease = NULL;
    tl_transfer *group = NULL;
    enum { OWNED, LEASED, OUT, BACK, FROM, INTO = FROM + 2, LAYOUTS = INTO + 2 };
    tl_layout *layouts[LAYOUTS] = {0};
    const tl_run leased = {0, BLOCK, BLOCK, BLOCKS};
    tl_status status = open_both(world);
    TRY(introduce(&world->far, near, &far));
    TRY(blocks_of(tl_agent_self(world->far.agent), world->far.region, 0, &layouts[OWNED]));
    TRY(tl_lease_grant(layouts[OWNED], TL_LEASE_READ | TL_LEASE_WRITE, PATIENCE, 3, &lease));
    TRY(tl_layout_redeem(far, tl_lease_ticket(lease), TL_TICKET_SIZE, &leased, 1,
                         &layouts[LEASED]));
    TRY(blocks_of(tl_agent_self(near->agent), near->region, 0, &layouts[OUT]));
    TRY(blocks_of(tl_agent_self(near->agent), near->region, 1, &layouts[BACK]));
    TRY(move(near->agent, layouts[OUT], layouts[LEASED], NULL));
    for (size_t half = 0; half < 2; half++) {
        const tl_axis axis = {BLOCK / 200, 200};
        TRY(tl_layout_reshard(layouts[LEASED], 100 * half, 100, &axis, 1, &layouts[FROM + half]));
        TRY(tl_layout_reshard(layouts[BACK], 100 * half, 100, &axis, 1, &layouts[INTO + half]));
    }
    TRY(tl_transfer_create_group(&layouts[FROM], &layouts[INTO], 2, &group));
    TRY(run(group));
    require(status != TL_PENDING);
    for (size_t block = 0; block < BLOCKS && !status; block++)
        assert_same_bytes(area(near, 1) + block * BLOCK, area(near, 0) + block * BLOCK, BLOCK - 1);
    require(status || tl_lease_wait(lease, 0) == TL_OK);
    tl_transfer_release(group);
    tl_lease_release(lease);
    for (size_t i = 0; i < LAYOUTS; i++)
        tl_layout_release(layouts[i]);
    tl_peer_release(far);
    return status;
}

tl_status listener_flow(struct world *world)
{
    const tl_patience patience = {2 * SECOND};
    tl_peer *far = NULL, *near = NULL;
    char address[32];
    tl_status status = open_both(world);
    if (!world->far.port)
        TRY(tl_agent_listen(world->far.agent, "127.0.0.1:0", &world->far.port));
    snprintf(address, sizeof address, "127.0.0.1:%u", world->far.port);
    TRY(tl_peer_fetch(world->near.agent, address, &patience, &far));
    TRY(tl_agent_announce(world->near.agent, address, &patience));
    tl_region_info region;
    if (!status) {
        assert_ok(tl_region_find(far, "pool", &region, sizeof region));
        assert_ok(tl_peer_find(world->far.agent, world->near.name, &near));
    }
    TRY(tl_agent_withdraw(world->near.agent, address, &patience));
    tl_peer_release(far);
    tl_peer_release(near);
    return status;
}

static tl_status publish(struct side *side, tl_peer *store, const char *path)
{
    tl_region_info item;
    tl_layout *ours = NULL, *theirs = NULL;
    const tl_run whole = {0, BYTES, 0, 1};
    tl_status status = tl_store_register(store, path, TL_ITEM_ATOMIC, BYTES, &item, sizeof item);
    TRY(tl_layout_create(tl_agent_self(side->agent), side->region, &whole, 1, &ours));
    TRY(tl_layout_create(store, item.id, &whole, 1, &theirs));
    TRY(move(side->agent, ours, theirs, NULL));
    tl_layout_release(ours);
    tl_layout_release(theirs);
    int64_t size;
    TRY(tl_store_query(store, &path, 1, &size));
    require(status || size == BYTES);
    return status;
}

tl_status files_flow(struct world *world)
{
    char path[256];
    snprintf(path, sizeof path, "%s/file", world->folder);
    tl_peer *store = NULL;
    tl_status status = open_side(world, &world->near);
    TRY(tl_store_open(world->near.agent, "file", &(tl_option){"engine", "threads"}, 1, &store));
    TRY(publish(&world->near, store, path));
    const uint32_t kinds[] = {TL_ITEM_WRITE | TL_ITEM_SYNC, TL_ITEM_WRITE | TL_ITEM_DIRECT};
    for (size_t i = 0; i < COUNT_OF(kinds) && !status; i++) {
        tl_region_info item;
        fill_pattern(area(&world->near, 0), BYTES, random_next());
        TRY(tl_store_register(store, path, kinds[i], TL_ITEM_SIZE, &item, sizeof item));
        TRY(round_trip(&world->near, store, item.id, NULL));
    }
    if (store)
        assert_ok(tl_peer_remove(store));
    tl_peer_release(store);
    return status;
}

/* ---- Experts ---- */

#define HIDDEN 128

/* So that the other rank does not wait out its timeout. */
static atomic_bool has_one_failed;

static int one_has_failed(void *unused)
{
    (void)unused;
    return has_one_failed;
}

struct member {
    struct side *side, *other;
    int rank;
    tl_status status;
};

/* A token of ones goes to one expert on each rank, with weights of 1. */
static tl_status run_layer(tl_ep *ep, int other)
{
    uint16_t token[HIDDEN], rows[2][HIDDEN], sums[HIDDEN];
    int32_t sources[2], count, mask[2];
    int64_t ranges[2];
    for (size_t i = 0; i < HIDDEN; i++)
        token[i] = 0x3f80;
    tl_ep_routing routing = {(int32_t[]){0, 1}, TL_INT32, 1, 2};
    tl_ep_handle handle = {2, 1, HIDDEN, sources, ranges};
    tl_ep_dispatch_args dispatch = {token, routing, .handle = handle, .rows = rows,
                                    .counts = &count};
    tl_ep_combine_args combine = {rows, 0, routing, (float[]){1, 1}, 0, handle, sums};
    tl_status status = tl_ep_dispatch(ep, &dispatch, sizeof dispatch, NULL);
    TRY(tl_ep_combine(ep, &combine, sizeof combine, NULL));
    TRY(tl_ep_write_mask(ep, mask, NULL));
    require(status || sums[0] == 0x4000 || (mask[other] && sums[0] == 0x3f80));
    return status ?: sums[0] == 0x4000 ? TL_OK : FAIL(TL_ERR_DISCONNECTED, "a rank was lost");
}

static void *take_part(void *argument)
{
    struct member *member = argument;
    tl_ep *ep = member->side->ep;
    int other = !member->rank;
    tl_peer *peer = NULL;
    tl_status status = introduce(member->other, member->side, &peer);
    TRY(tl_ep_connect(ep, &other, &peer, 1, &(tl_patience){2 * SECOND, one_has_failed}));
    TRY(tl_ep_set_masked(ep, other, false, NULL));
    TRY(run_layer(ep, other));
    has_one_failed |= status != TL_OK;
    tl_ep_disconnect(ep, other, NULL);
    tl_peer_release(peer);
    member->status = status;
    return NULL;
}

tl_status experts_flow(struct world *world)
{
    struct member members[] = {{&world->near, &world->far, 0}, {&world->far, &world->near, 1}};
    tl_status status = open_both(world);
    for (struct member *member = members; member < members + 2; member++) {
        tl_ep_config config = {member->rank, 2, 1, 0, 64 * KIB, 2 * SECOND, one_has_failed};
        if (!member->side->ep)
            TRY(tl_ep_create(member->side->agent, &config, sizeof config, &member->side->ep));
    }
    pthread_t thread;
    has_one_failed = false;
    if (status || pthread_create(&thread, NULL, take_part, &members[1]))
        return status ?: FAIL(TL_ERR_SYSTEM, "the test has no thread");
    take_part(&members[0]);
    pthread_join(thread, NULL);
    status = members[0].status ?: members[1].status;
    return status ? FAIL(status, "a rank failed") : TL_OK;
}

/* Writes a safetensors file of one tensor, in the first run, when no call is made to fail. */
static void write_checkpoint(const char *path, const void *bytes, size_t size)
{
    static const char header[] =
        "{\"w\":{\"dtype\":\"F32\",\"shape\":[300,9],\"data_offsets\":[0,10800]}}  ";
    static bool is_written;
    if (is_written)
        return;
    is_written = true;
    FILE *file = fopen(path, "we");
    require(file && fwrite(&(uint64_t){htole64(strlen(header))}, 8, 1, file) &&
            fputs(header, file) >= 0 && fwrite(bytes, size, 1, file) && !fclose(file));
}

static tl_status run_pull(tl_pull *pull, uint16_t *into, const float *expected, size_t count)
{
    memset(into, 0, count * sizeof *into);
    tl_status status = tl_pull_post(pull) ?: tl_pull_wait(pull, PATIENCE);
    require(status != TL_PENDING);
    for (size_t i = 0; i < count && !status; i++)
        assert_same_bytes(&into[i % 9 * 300 + i / 9], (const char *)&expected[i] + 2, 2);
    return status;
}

/* Pulls and loads fp32 into a transposed bf16 tensor. */
tl_status weights_flow(struct world *world)
{
    static float values[2700];
    static uint16_t into[2700];
    const uint64_t shape[] = {300, 9};
    tl_tensor theirs = {"w", values, 0, TL_DTYPE_FLOAT32, 2, shape};
    tl_tensor ours = {"w", into, 0, TL_DTYPE_BFLOAT16, 2, shape, (int64_t[]){2, 600}};
    char path[256];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)(i % 199);
    snprintf(path, sizeof path, "%s/file", world->folder);
    write_checkpoint(path, values, sizeof values);

    tl_model *model = NULL;
    tl_pull *pull = NULL, *load = NULL;
    tl_peer *far = NULL, *store = NULL;
    tl_status status = open_both(world);
    TRY(tl_model_publish(world->far.agent, "policy", &theirs, 1, 1, &model));
    TRY(introduce(&world->far, &world->near, &far));
    TRY(tl_pull_create(world->near.agent, "policy", &far, 1, &ours, 1, &pull));
    TRY(run_pull(pull, into, values, COUNT_OF(values)));
    TRY(tl_store_open(world->near.agent, "file", NULL, 0, &store));
    TRY(tl_pull_create_load(world->near.agent, store, path, &ours, 1, &load));
    TRY(run_pull(load, into, values, COUNT_OF(values)));
    tl_pull_release(pull);
    tl_pull_release(load);
    tl_model_release(model);
    if (store)
        tl_peer_remove(store);
    tl_peer_release(store);
    tl_peer_release(far);
    return status;
}
