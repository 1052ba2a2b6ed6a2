/* Casting at the publisher, so that the wire carries the narrow type.
 *
 * A slot is lent to the pull that asked for it, which reads it and then returns it. A slot that is
 * overdue may be taken for another call; its return then fails, and the pull asks again. So a
 * frozen reader holds up nobody for long, and nobody counts bytes from a slot that was reused.
 */
#include "weights/model.h"
#include "weights/views.h"

#define MOST_PATIENCE (60 * SECOND)

struct request_box {
    const struct shard *shard;
    tl_dtype dtype;
    struct box box;
};

/* Reads a box that is within its shard, and is not empty. */
static bool read_box(const tl_model *model, struct reader *list, struct request_box *wanted)
{
    uint32_t index = read_u32(list);
    wanted->dtype = read_u8(list);
    if (index >= model->tensors.shards.count)
        return false;
    wanted->shard = &model->tensors.shards.at[index];
    wanted->box.rank = wanted->shard->rank;
    for (unsigned axis = 0; axis < wanted->box.rank; axis++) {
        wanted->box.offset[axis] = read_u64(list);
        wanted->box.shape[axis] = read_u64(list);
    }
    return !list->overrun && wanted->shard->dtype == TL_DTYPE_FLOAT32 &&
           (wanted->dtype == TL_DTYPE_BFLOAT16 || wanted->dtype == TL_DTYPE_FLOAT16) &&
           box_is_within(&wanted->box, wanted->shard) && box_volume(&wanted->box);
}

static bool is_sound(const tl_model *model, struct reader list)
{
    struct request_box wanted;
    uint64_t room = CAST_SLOT_BYTES;
    for (size_t count = 0; list.left; count++) {
        if (count == MAX_CAST_BOXES || !read_box(model, &list, &wanted) ||
            __builtin_sub_overflow(room, box_volume(&wanted.box) * tl_dtype_size(wanted.dtype),
                                   &room))
            return false;
    }
    return true;
}

/* Boxes that the host cannot cast in place are gathered into `scratch` by the first pass, and cast
 * from there by the second. */
static tl_status cast_pass(tl_model *model, struct reader list, uint64_t start,
                           struct buffer *scratch, struct moves *gather)
{
    struct request_box wanted;
    for (uint64_t gathered = 0; list.left && read_box(model, &list, &wanted);) {
        const struct box *box = &wanted.box;
        struct view to = view_in_buffer(&model->casters.buffer, &start, wanted.dtype, box);
        struct view from = view_in_shard(wanted.shard, box);
        if (views_suit_host(&to, &from, box)) {
            if (gather)
                view_cast(&to, &from, box);
            continue;
        }
        tl_status status = buffer_open(scratch, model->lifetime.agent, 2 * CAST_SLOT_BYTES, false);
        if (status)
            return status;
        struct view packed = view_in_buffer(scratch, &gathered, from.dtype, box);
        if (gather)
            moves_add(gather, &packed, &from, box);
        else
            view_cast(&to, &packed, box);
    }
    return TL_OK;
}

static tl_status fill(tl_model *model, struct reader list, size_t slot, struct buffer *scratch)
{
    tl_peer *self = tl_agent_self(model->lifetime.agent);
    struct moves gather = {self, self};
    uint64_t start = slot * CAST_SLOT_BYTES;
    if (!is_sound(model, list))
        return FAIL(TL_ERR_PROTOCOL, "it got a malformed list of boxes to cast");
    tl_status status = cast_pass(model, list, start, scratch, &gather);
    bool has_gathered = gather.run_count || gather.part_count;
    status = moves_run(&gather) ?: status;
    return status || !has_gathered ? status : cast_pass(model, list, start, scratch, NULL);
}

/* The lowest free slot, which is likeliest to be in a cache; or else one that is overdue. */
static struct cast_slot *find_slot(struct casters *casters)
{
    struct cast_slot *overdue = NULL;
    int64_t now = clock_now();
    for (struct cast_slot *slot = casters->slots; slot < casters->slots + CAST_SLOTS; slot++) {
        if (slot->state == SLOT_FREE)
            return slot;
        if (slot->state == SLOT_LENT && slot->due <= now && (!overdue || slot->due < overdue->due))
            overdue = slot;
    }
    return overdue;
}

/* Drops the lock. */
static void serve(tl_model *model, struct inbound *call, struct cast_slot *slot,
                  struct buffer *scratch)
{
    struct casters *casters = &model->casters;
    struct reader request = {call->request + 1, call->size - 1};
    size_t number = (size_t)(slot - casters->slots);
    *slot = (struct cast_slot){SLOT_FILLING, .pull = read_u64(&request), ++casters->last_serial};
    read_span(&request, sizeof model->version);
    uint64_t patience = read_u64(&request);
    context_unlock(model->lifetime.context);
    tl_status status = fill(model, request, number, scratch);
    context_lock(model->lifetime.context);
    slot->state = status || !call->caller ? SLOT_FREE : SLOT_LENT;
    slot->caller = call->caller;
    slot->due = clock_now() + (int64_t)MIN(patience, MOST_PATIENCE);
    uint8_t reply[9], *next = reply;
    write_u8(&next, number);
    write_u64(&next, slot->serial);
    if (status)
        inbound_refuse(call, status, "%s", tl_last_error());
    else
        inbound_reply(call, reply, sizeof reply);
}

/* No timer watches for overdue slots, because held calls are asked again, which wakes a thread. */
static void *run(void *argument)
{
    tl_model *model = argument;
    struct casters *casters = &model->casters;
    struct context *context = model->lifetime.context;
    struct buffer scratch = {0};
    context_lock(context);
    while (!model->lifetime.is_stopped) {
        struct cast_slot *slot = casters->queue.calls ? find_slot(casters) : NULL;
        if (slot)
            serve(model, calls_take(&casters->queue), slot, &scratch);
        else
            condition_wait(&casters->has_work, &context->progress.mutex, NEVER);
    }
    context_unlock(context);
    buffer_close(&scratch, model->lifetime.agent);
    return NULL;
}

tl_status casters_start(tl_model *model)
{
    struct casters *casters = &model->casters;
    const struct progress *progress = &model->lifetime.context->progress;
    const struct shards *shards = &model->tensors.shards;
    bool has_fp32 = false;
    for (size_t i = 0; i < shards->count; i++)
        has_fp32 |= shards->at[i].dtype == TL_DTYPE_FLOAT32;
    if (!has_fp32)
        return TL_OK;
    unsigned wanted = MAX(MIN(progress->spread_limit / 2, MAX_CASTERS), 1);
    tl_status status =
        buffer_open(&casters->buffer, model->lifetime.agent, CAST_SLOTS * CAST_SLOT_BYTES, true);
    while (!status && casters->count < wanted) {
        status =
            system_start_thread(&casters->threads[casters->count], &progress->cores, run, model);
        casters->count += !status;
    }
    return status;
}

void casters_join(tl_model *model)
{
    while (model->casters.count)
        pthread_join(model->casters.threads[--model->casters.count], NULL);
}

void casters_queue(tl_model *model, struct inbound *call)
{
    if (!model->casters.buffer.memory) {
        inbound_refuse(call, TL_ERR_PROTOCOL, "it has nothing to cast");
        return;
    }
    calls_hold(&model->casters.queue, call);
    pthread_cond_signal(&model->casters.has_work);
}

static void free_slot(struct casters *casters, struct cast_slot *slot)
{
    slot->state = SLOT_FREE;
    if (casters->queue.calls)
        pthread_cond_signal(&casters->has_work);
}

void casters_take_return(tl_model *model, struct inbound *call, struct reader *request)
{
    struct cast_slot *slot = &model->casters.slots[read_u8(request) % CAST_SLOTS];
    uint8_t was_ours = slot->state == SLOT_LENT && slot->serial == read_u64(request);
    if (was_ours)
        free_slot(&model->casters, slot);
    inbound_reply(call, &was_ours, 1);
}

void casters_reclaim(tl_model *model, uint64_t pull, const struct caller *caller)
{
    for (size_t i = 0; i < CAST_SLOTS; i++) {
        struct cast_slot *slot = &model->casters.slots[i];
        if (slot->state == SLOT_LENT && (caller ? slot->caller == caller : slot->pull == pull))
            free_slot(&model->casters, slot);
    }
}
