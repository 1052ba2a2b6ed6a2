#include "weights/plan.h"

#include "weights/messages.h"

#define SLICE_BYTES (512 * KIB)
#define WINDOW_CHUNKS 8
#define LEAST_WINDOW (16 * MIB)
#define SHORT_GAP (8 * KIB)
#define MAX_SLICES (1 << 24)

/* Each receiver of a chain lags a chunk behind, so those from a relay are small. Larger ones cost
 * fewer round trips. An object store needs many large requests in flight. */
static const struct sizes {
    uint64_t chunks, least_chunk, most_chunk;
    size_t slot_size, slot_count;
} sizes_for[] = {[SOURCE_PUBLISHERS] = {32, 4 * MIB, 16 * MIB, 2 * MIB, 8},
                 [SOURCE_RELAY] = {128, MIB, 16 * MIB},
                 [SOURCE_FILES] = {1, 32 * MIB, 32 * MIB, 2 * MIB, 8},
                 [SOURCE_OBJECTS] = {1, 32 * MIB, 32 * MIB, 4 * MIB, 12}};

struct planner {
    struct plan *plan;
    const struct source *sources;
    enum source_kind kind;
    uint64_t *loads; /* bytes so far, by source */
    uint64_t random;
    const struct need *need;
    uint64_t chunk_size, chunk_start, position;
    size_t chunk_first; /* slice */
};

/* Makes room for one more item. */
static bool grow(void *items, size_t count, size_t *capacity, size_t item_size)
{
    if (count < *capacity)
        return true;
    void *larger = realloc(*(void **)items, (2 * count + 64) * item_size);
    if (larger) {
        *(void **)items = larger;
        *capacity = 2 * count + 64;
    }
    return larger;
}

struct view slice_in_slot(const struct slice *slice, const struct buffer *buffer, uint64_t *start)
{
    tl_dtype dtype = (slice->path == PATH_CAST ? slice->need : slice->held)->dtype;
    struct view view = view_in_buffer(buffer, start, dtype, &slice->box);
    if (slice->has_gaps) {
        memcpy(view.strides, slice->held->strides, slice->box.rank * sizeof *view.strides);
        *start = view.start + view_reach(&view, &slice->box);
    }
    return view;
}

static uint64_t bytes_in_slot(const struct slice *slice)
{
    uint64_t end = 0;
    if (slice->path != PATH_DIRECT)
        slice_in_slot(slice, &(struct buffer){0}, &end);
    return end;
}

/* ---- Slices ---- */

/* A request for each row would cost an object store far more than the gaps do, and a file too if
 * they are short. */
static bool is_read_with_gaps(enum source_kind kind, const struct shard *held,
                              const struct box *box)
{
    struct view view = view_in_shard(held, box);
    uint64_t gaps = view_reach(&view, box) - box_volume(box) * tl_dtype_size(held->dtype), rows = 1;
    unsigned cut = box->rank;
    while (cut && box->shape[cut - 1] == held->shape[cut - 1])
        cut--;
    for (unsigned axis = 0; axis + 1 < cut; axis++)
        rows *= box->shape[axis];
    return gaps && (kind == SOURCE_OBJECTS || gaps / rows <= SHORT_GAP);
}

static tl_status add_slice(struct planner *planner, const struct shard *held, const struct box *box)
{
    struct plan *plan = planner->plan;
    struct slice slice = {planner->need->shard, held, .box = *box};
    slice.has_gaps = planner->kind >= SOURCE_FILES && is_read_with_gaps(planner->kind, held, box);
    if (slice.has_gaps || held->dtype != slice.need->dtype)
        slice.path =
            held->dtype == TL_DTYPE_FLOAT32 && planner->sources[held->source].manifest.cast_slots
                ? PATH_CAST
                : PATH_STAGED;
    if (slice.has_gaps && bytes_in_slot(&slice) > plan->slot_size) {
        struct box halves[2];
        box_halve(box, halves);
        return add_slice(planner, held, &halves[0]) ?: add_slice(planner, held, &halves[1]);
    }
    if (plan->slice_count == MAX_SLICES)
        return FAIL(TL_ERR_LIMIT, "a pull has at most %d pieces, and '%s' needs more", MAX_SLICES,
                    held->name);
    if (!grow(&plan->slices, plan->slice_count, &plan->slice_capacity, sizeof slice))
        return FAIL_NO_MEMORY("a plan");
    plan->slices[plan->slice_count++] = slice;
    planner->loads[held->source] += box_volume(box) * tl_dtype_size(slice.need->dtype);
    return TL_OK;
}

/* Moves the holders that meet the box to the front, and counts them. */
static size_t gather_holders(const struct box *box, const struct shard **holders, size_t count)
{
    size_t meeting = 0;
    for (size_t i = 0; i < count; i++) {
        const struct shard *holder = holders[i];
        if (box_meets(box, holder)) {
            holders[i] = holders[meeting];
            holders[meeting++] = holder;
        }
    }
    return meeting;
}

/* Takes what a random holder has of the box, from whichever of its replicas has given least so far,
 * and goes on with the boxes that are left around that. As in quicksort, the random choice keeps
 * the work near n log n. */
static tl_status cover(struct planner *planner, struct box box, size_t count)
{
    const struct shard **holders = planner->need->holders;
    if (!(count = gather_holders(&box, holders, count))) {
        char text[BOX_TEXT_SIZE];
        return FAIL(TL_ERR_NOT_FOUND, "none of the peers holds %s of '%s'",
                    box_format(box.rank, box.offset, box.shape, text), planner->need->shard->name);
    }
    planner->random = XXH3_64bits(&planner->random, sizeof planner->random);
    const struct shard *best = holders[planner->random % count];
    tl_status status = TL_OK;
    for (unsigned axis = 0; axis < box.rank && !status; axis++) {
        uint64_t start = box.offset[axis], end = start + box.shape[axis];
        uint64_t cuts[] = {start, MAX(start, best->offset[axis]),
                           MIN(end, best->offset[axis] + best->shape[axis]), end};
        for (int side = 0; side <= 2 && !status; side += 2) {
            box.offset[axis] = cuts[side];
            box.shape[axis] = cuts[side + 1] - cuts[side];
            status = box.shape[axis] ? cover(planner, box, count) : TL_OK;
        }
        box.offset[axis] = cuts[1];
        box.shape[axis] = cuts[2] - cuts[1];
    }
    for (size_t i = 0; i < count; i++) {
        if (planner->loads[holders[i]->source] < planner->loads[best->source] &&
            box_is_within(&box, holders[i]))
            best = holders[i];
    }
    return status ?: add_slice(planner, best, &box);
}

/* ---- Steps ---- */

/* Equal for slices that may share a step. One kind of memory on each side keeps it on its fastest
 * executor. */
static uint64_t class_of(const struct slice *slice)
{
    return (uint64_t)slice->held->source << 32 | slice->path << 16 |
           (unsigned)(slice->held->gpu + 1) << 8 | (unsigned)(slice->need->gpu + 1);
}

static int by_class(const void *left, const void *right)
{
    const struct slice *a = left, *b = right;
    if (class_of(a) != class_of(b))
        return class_of(a) < class_of(b) ? -1 : 1;
    if (a->held != b->held)
        return a->held < b->held ? -1 : 1;
    return a->box.rank
               ? (a->box.offset[0] > b->box.offset[0]) - (a->box.offset[0] < b->box.offset[0])
               : 0;
}

/* How many of the slices, at least one, make a step. */
static size_t step_length(const struct plan *plan, const struct slice *slices, size_t count)
{
    bool is_cast = slices->path == PATH_CAST;
    uint64_t room = is_cast ? CAST_SLOT_BYTES : plan->slot_size, list = 0;
    size_t length = 0;
    for (count = MIN(count, is_cast ? MAX_CAST_BOXES : TL_MAX_PARTS - 1); length < count;
         length++) {
        list += is_cast ? CAST_BOX_SIZE(slices[length].box.rank) : 0;
        if (class_of(&slices[length]) != class_of(slices) || list > CAST_LIST_BYTES ||
            __builtin_sub_overflow(room, bytes_in_slot(&slices[length]), &room))
            break;
    }
    assert(length);
    return length;
}

static tl_status end_chunk(struct planner *planner)
{
    struct plan *plan = planner->plan;
    size_t first = planner->chunk_first, end = plan->slice_count, alike = first;
    while (alike < end && class_of(&plan->slices[alike]) == class_of(&plan->slices[first]))
        alike++;
    if (alike < end)
        qsort(plan->slices + first, end - first, sizeof *plan->slices, by_class);
    while (first < end) {
        if (!grow(&plan->steps, plan->step_count, &plan->step_capacity, sizeof *plan->steps))
            return FAIL_NO_MEMORY("a plan");
        size_t count = step_length(plan, plan->slices + first, end - first);
        plan->steps[plan->step_count++] =
            (struct step){first, count, planner->chunk_start, planner->position};
        first += count;
    }
    planner->chunk_first = end;
    planner->chunk_start = planner->position;
    return TL_OK;
}

static tl_status add_box(struct planner *planner, const struct box *box)
{
    uint64_t bytes = box_volume(box) * tl_dtype_size(planner->need->shard->dtype);
    if (bytes > SLICE_BYTES) {
        struct box halves[2];
        box_halve(box, halves);
        return add_box(planner, &halves[0]) ?: add_box(planner, &halves[1]);
    }
    if ((planner->position += bytes) <= planner->chunk_start)
        return TL_OK;
    tl_status status = cover(planner, *box, planner->need->holder_count);
    return status || planner->position - planner->chunk_start < planner->chunk_size
               ? status
               : end_chunk(planner);
}

tl_status plan_make(struct plan *plan, const struct matches *matches, const struct source *sources,
                    size_t source_count, enum source_kind kind, uint64_t start)
{
    const struct sizes *sizes = &sizes_for[kind];
    uint64_t chunk_size =
        MIN(MAX(matches->bytes / sizes->chunks, sizes->least_chunk), sizes->most_chunk);
    *plan = (struct plan){.bytes = matches->bytes,
                          .window = MAX(WINDOW_CHUNKS * chunk_size, LEAST_WINDOW),
                          sizes->slot_size,
                          sizes->slot_count};
    struct planner planner = {
        plan, sources, kind, calloc(source_count + 1, sizeof(uint64_t)), .chunk_size = chunk_size,
        start};
    tl_status status = planner.loads ? system_random(&planner.random, sizeof planner.random)
                                     : FAIL_NO_MEMORY("a plan");
    for (size_t i = 0; i < matches->count && !status; i++) {
        planner.need = &matches->needs[i];
        struct box box = shard_box(planner.need->shard);
        status = add_box(&planner, &box);
    }
    free(planner.loads);
    return status ?: end_chunk(&planner);
}

void plan_free(struct plan *plan)
{
    for (size_t i = 0; i < plan->step_count; i++)
        tl_transfer_release(plan->steps[i].read);
    free(plan->steps);
    free(plan->slices);
    *plan = (struct plan){0};
}
