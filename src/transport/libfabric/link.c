#include "platform/bytes.h"
#include "platform/containers.h"
#include "platform/util.h"
#include "transport/libfabric/fabric.h"

#include <rdma/fi_rma.h>

struct link {
    struct engine *engine;
    size_t rail_count;  /* the peer's */
    fi_addr_t *entries; /* for each of our rails and each of its; entered on first use */
    size_t turn;
    size_t batches;
    bool has_failed;
    bool is_held_back; /* within one call of issue_all() */
    uint8_t names[];
};

struct key {
    uint64_t origin;
    size_t count;
    struct {
        size_t rail;
        uint64_t value;
    } on[RAILS_PER_PIN];
};

tl_status link_connect(void *argument, const void *address, size_t size, void **result)
{
    struct engine *engine = argument;
    size_t rails = size / engine->name_size;
    if (!rails || rails > TL_MAX_NICS || size % engine->name_size)
        return FAIL(TL_ERR_UNREACHABLE, "its NICs have another kind of address than ours");
    struct link *link = calloc(1, sizeof *link + size + MAX_NAME_SIZE);
    fi_addr_t *entries = calloc(engine->rail_count * rails, sizeof *entries);
    if (!link || !entries) {
        free(link);
        free(entries);
        return FAIL_NO_MEMORY("a link");
    }
    *link = (struct link){engine, rails, entries};
    memcpy(link->names, address, size);
    for (size_t i = 0; i < engine->rail_count * rails; i++)
        entries[i] = FI_ADDR_NOTAVAIL;
    *result = link;
    return TL_OK;
}

tl_status link_import_key(void *link, const void *bytes, size_t size, void **result)
{
    struct reader reader = {bytes, size};
    struct key key = {.origin = read_u64(&reader)};
    bool is_sound = reader.left;
    for (; reader.left && key.count < RAILS_PER_PIN; key.count++) {
        key.on[key.count].rail = read_u8(&reader);
        key.on[key.count].value = read_u64(&reader);
        is_sound &= key.on[key.count].rail < ((struct link *)link)->rail_count;
    }
    if (!is_sound || reader.left || reader.overrun)
        return FAIL(TL_ERR_PROTOCOL, "its key is malformed");
    if (!(*result = malloc(sizeof key)))
        return FAIL_NO_MEMORY("a key");
    memcpy(*result, &key, sizeof key);
    return TL_OK;
}

static void end_batch(struct engine *engine, tl_rdma_batch *batch, tl_status status)
{
    ((struct link *)batch->own.link)->batches--;
    engine->unissued -= batch->own.issued < batch->count;
    DL_DELETE2(engine->batches, batch, own.prev, own.next);
    batch->status = status;
}

/* Nothing more of it is issued. */
static void spoil(struct engine *engine, tl_rdma_batch *batch, int error)
{
    batch->reason = batch->reason ?: fabric.fi_strerror(error);
    ((struct link *)batch->own.link)->has_failed = true;
    engine->unissued -= batch->own.issued < batch->count;
    batch->own.issued = batch->count;
}

static void end_if_over(struct engine *engine, tl_rdma_batch *batch)
{
    if (!batch->own.outstanding && batch->own.issued == batch->count)
        end_batch(engine, batch, batch->reason ? TL_ERR_DISCONNECTED : TL_OK);
}

static ssize_t issue_one(struct link *link, tl_rdma_batch *batch)
{
    const tl_rdma_operation *operation = &batch->operations[batch->own.issued];
    const struct pin *pin = operation->pin;
    const struct key *key = operation->key;
    size_t near = link->turn % pin->count, far = link->turn % key->count;
    struct rail *rail = &link->engine->rails[pin->on[near].rail];
    struct endpoint *issuing = &rail->endpoints[ISSUING];
    if (!issuing->handle && rail_open_endpoint(rail, ISSUING))
        return -FI_EOPBADSTATE;
    fi_addr_t *entry = &link->entries[pin->on[near].rail * link->rail_count + key->on[far].rail];
    const uint8_t *name = link->names + key->on[far].rail * link->engine->name_size;
    if (*entry == FI_ADDR_NOTAVAIL && fi_av_insert(rail->peers, name, 1, entry, 0, NULL) != 1) {
        *entry = FI_ADDR_NOTAVAIL;
        return -FI_EADDRNOTAVAIL;
    }
    void *descriptor = fi_mr_desc(pin->on[near].region);
    struct fi_msg_rma message = {
        .msg_iov = &(struct iovec){(void *)(uintptr_t)operation->near, operation->size},
        .desc = &descriptor,
        .iov_count = 1,
        .addr = *entry,
        .rma_iov =
            &(struct fi_rma_iov){operation->far - key->origin, operation->size, key->on[far].value},
        .rma_iov_count = 1,
        .context = batch};
    return batch->is_write
               ? fi_writemsg(issuing->handle, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
               : fi_readmsg(issuing->handle, &message, FI_COMPLETION);
}

/* Until a queue is full. False if nothing was taken. */
static bool issue(struct engine *engine, tl_rdma_batch *batch)
{
    struct link *link = batch->own.link;
    size_t first = batch->own.issued;
    while (batch->own.issued < batch->count && !link->is_held_back) {
        ssize_t result = issue_one(link, batch);
        if (result == -FI_EAGAIN) {
            link->is_held_back = true;
        } else if (result) {
            spoil(engine, batch, (int)-result);
        } else {
            link->turn++;
            batch->own.outstanding++;
            engine->unissued -= ++batch->own.issued == batch->count;
        }
    }
    bool has_moved = batch->own.issued != first;
    end_if_over(engine, batch);
    return has_moved;
}

static bool issue_all(struct engine *engine)
{
    bool has_moved = false;
    tl_rdma_batch *batch, *next;
    DL_FOREACH2 (engine->batches, batch, own.next)
        ((struct link *)batch->own.link)->is_held_back = false;
    DL_FOREACH_SAFE2 (engine->batches, batch, next, own.next)
        has_moved |= issue(engine, batch);
    return has_moved;
}

void link_post(void *argument, tl_rdma_batch *batch)
{
    struct link *link = argument;
    batch->own.link = link;
    link->batches++;
    link->engine->unissued++;
    DL_APPEND2(link->engine->batches, batch, own.prev, own.next);
    issue_all(link->engine);
}

static void count_off(struct engine *engine, tl_rdma_batch *batch, int error)
{
    if (error)
        spoil(engine, batch, error);
    batch->own.outstanding--;
    end_if_over(engine, batch);
}

/* Reading also drives the provider. What fails on a serving endpoint is the peer's to hear of. */
static bool read_completions(struct engine *engine, const struct rail *rail, unsigned role)
{
    struct fid_cq *queue = rail->endpoints[role].completions;
    struct fi_cq_entry entries[64];
    ssize_t count = queue ? fi_cq_read(queue, entries, COUNT_OF(entries)) : 0;
    for (ssize_t i = 0; i < count && role == ISSUING; i++)
        count_off(engine, entries[i].op_context, 0);
    if (count != -FI_EAVAIL)
        return count > 0;
    struct {
        struct fi_cq_err_entry known;
        uint64_t newer[4];
    } failure = {0};
    if (fi_cq_readerr(queue, &failure.known, 0) == 1 && role == ISSUING && failure.known.op_context)
        count_off(engine, failure.known.op_context, failure.known.err ?: FI_EOTHER);
    return true;
}

bool links_poll(void *argument)
{
    struct engine *engine = argument;
    bool has_moved = false;
    for (size_t i = 0; i < engine->rail_count * ENDPOINTS; i++)
        has_moved |= read_completions(engine, &engine->rails[i / ENDPOINTS], i % ENDPOINTS);
    return (engine->unissued && issue_all(engine)) || has_moved;
}

static void cut_all_short(struct engine *engine)
{
    for (size_t i = 0; i < engine->rail_count; i++)
        rail_close_endpoint(&engine->rails[i], ISSUING);
    while (engine->batches)
        end_batch(engine, engine->batches,
                  engine->batches->reason ? TL_ERR_DISCONNECTED : TL_ERR_CANCELLED);
}

void link_disconnect(void *argument)
{
    struct link *link = argument;
    struct engine *engine = link->engine;
    if (link->batches || link->has_failed)
        cut_all_short(engine);
    for (size_t i = 0; i < engine->rail_count * link->rail_count; i++) {
        if (link->entries[i] != FI_ADDR_NOTAVAIL)
            fi_av_remove(engine->rails[i / link->rail_count].peers, &link->entries[i], 1, 0);
    }
    free(link->entries);
    free(link);
}
