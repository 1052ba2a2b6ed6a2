#include "weights/views.h"

#include "weights/cast.h"

/* A run is walked block by block, so many short rows go better as a grid. */
#define SHORT_ROW_BYTES 256
#define MANY_ROWS 256
/* A transfer copies rows of fewer elements a matrix at a time. */
#define TILED_ROW_LENGTH 16

#define STRETCH 128 /* elements that are cast between two rounds of prefetching */
#define LEAD 1024   /* elements that are prefetched ahead */

enum { TO, FROM };

/* A box as rows that are contiguous on both sides, in the destination's order. */
struct rows {
    uint64_t length; /* in elements */
    unsigned rank;
    struct rows_axis {
        uint64_t count, strides[2]; /* strides wrap, so a peer's cannot overflow */
    } axes[TL_MAX_DIMENSIONS];
};

struct paired_run {
    tl_region_id region[2];
    uint64_t start[2], stride[2], size, count;
};

struct view view_in_shard(const struct shard *shard, const struct box *box)
{
    struct view view = {shard->region, .dtype = shard->dtype};
    uint64_t skipped = 0;
    for (unsigned axis = 0; axis < box->rank; axis++) {
        view.strides[axis] = shard->strides[axis];
        skipped += (box->offset[axis] - shard->offset[axis]) * (uint64_t)shard->strides[axis];
    }
    view.start = shard->start + skipped;
    view.address = shard->address ? shard->address + (int64_t)skipped : NULL;
    return view;
}

struct view view_in_buffer(const struct buffer *buffer, uint64_t *start, tl_dtype dtype,
                           const struct box *box)
{
    struct view view = {buffer->region, *start, buffer->memory ? buffer->memory + *start : NULL,
                        dtype};
    uint64_t size = tl_dtype_size(dtype);
    for (unsigned axis = box->rank; axis--; size *= box->shape[axis])
        view.strides[axis] = (int64_t)size;
    *start += size;
    return view;
}

uint64_t view_reach(const struct view *view, const struct box *box)
{
    uint64_t reach = tl_dtype_size(view->dtype);
    for (unsigned axis = 0; axis < box->rank; axis++)
        reach += (box->shape[axis] - 1) * (uint64_t)view->strides[axis];
    return reach;
}

static bool continues(const uint64_t outer[2], uint64_t count, const uint64_t inner[2])
{
    return outer[TO] == count * inner[TO] && outer[FROM] == count * inner[FROM];
}

static struct rows rows_of(const struct view *to, const struct view *from, const struct box *box)
{
    struct rows_axis sorted[TL_MAX_DIMENSIONS];
    unsigned count = 0;
    for (unsigned axis = 0; axis < box->rank; axis++) {
        struct rows_axis new = {box->shape[axis],
                                {(uint64_t)to->strides[axis], (uint64_t)from->strides[axis]}};
        if (new.count == 1)
            continue;
        unsigned place = count++;
        for (; place && magnitude(sorted[place - 1].strides[TO]) < magnitude(new.strides[TO]);
             place--)
            sorted[place] = sorted[place - 1];
        sorted[place] = new;
    }
    struct rows rows = {.length = 1};
    for (const struct rows_axis *axis = sorted; axis < sorted + count; axis++) {
        bool merges =
            rows.rank && continues(rows.axes[rows.rank - 1].strides, axis->count, axis->strides);
        uint64_t outer = merges ? rows.axes[--rows.rank].count : 1;
        rows.axes[rows.rank] = *axis;
        rows.axes[rows.rank++].count *= outer;
    }
    const uint64_t sizes[] = {tl_dtype_size(to->dtype), tl_dtype_size(from->dtype)};
    if (rows.rank && continues(rows.axes[rows.rank - 1].strides, 1, sizes))
        rows.length = rows.axes[--rows.rank].count;
    return rows;
}

/* ---- On this thread ---- */

bool views_suit_host(const struct view *to, const struct view *from, const struct box *box)
{
    return to->address && from->address &&
           (box_volume(box) < MANY_ROWS || rows_of(to, from, box).length >= TILED_ROW_LENGTH);
}

/* Steps through the rows, in stretches of up to STRETCH elements. */
struct walk {
    uint64_t position[TL_MAX_DIMENSIONS];
    uint64_t row[2], column; /* the row's offset in bytes on each side, and an element in it */
    uint64_t left;           /* elements */
};

static inline uint64_t next_length(const struct walk *walk, const struct rows *rows)
{
    return MIN(rows->length - walk->column, STRETCH);
}

static inline void walk_on(struct walk *walk, const struct rows *rows, uint64_t length)
{
    walk->left -= length;
    if ((walk->column += length) < rows->length)
        return;
    walk->column = 0;
    for (unsigned axis = rows->rank; axis--; walk->position[axis] = 0) {
        bool wraps = ++walk->position[axis] == rows->axes[axis].count;
        for (int side = TO; side <= FROM; side++)
            walk->row[side] +=
                rows->axes[axis].strides[side] * (wraps ? 1 - walk->position[axis] : 1);
        if (!wraps)
            break;
    }
}

static inline char *walk_at(const struct walk *walk, const struct view *view, int side, size_t size)
{
    return view->address + (int64_t)(walk->row[side] + walk->column * size);
}

/* Short rows and small pages defeat the processor's prefetcher, so a second walk runs ahead. */
void view_cast(const struct view *to, const struct view *from, const struct box *box)
{
    const struct rows rows = rows_of(to, from, box);
    cast_fn *cast = to->dtype == from->dtype ? NULL : cast_between(to->dtype, from->dtype);
    const size_t to_size = tl_dtype_size(to->dtype), from_size = tl_dtype_size(from->dtype);
    struct walk at = {.left = box_volume(box)}, ahead = at;
    for (uint64_t length; at.left; walk_on(&at, &rows, length)) {
        for (; ahead.left && at.left - ahead.left < LEAD; walk_on(&ahead, &rows, length)) {
            const char *source = walk_at(&ahead, from, FROM, from_size);
            const char *destination = walk_at(&ahead, to, TO, to_size);
            length = next_length(&ahead, &rows);
            for (size_t line = 0; line < length * from_size; line += CACHE_LINE)
                __builtin_prefetch(source + line);
            for (size_t line = 0; line < length * to_size; line += CACHE_LINE)
                __builtin_prefetch(destination + line, 1);
        }
        char *destination = walk_at(&at, to, TO, to_size);
        const char *source = walk_at(&at, from, FROM, from_size);
        length = next_length(&at, &rows);
        if (cast)
            cast(destination, source, length);
        else
            memcpy(destination, source, length * to_size);
    }
}

/* ---- As a transfer ---- */

static void add_run(struct moves *moves, struct paired_run run)
{
    if (moves->run_count == moves->run_capacity) {
        size_t capacity = 2 * moves->run_capacity + 16;
        struct paired_run *runs = realloc(moves->runs, capacity * sizeof *runs);
        if (!runs) {
            moves->status = FAIL_NO_MEMORY("a list of blocks");
            return;
        }
        moves->runs = runs;
        moves->run_capacity = capacity;
    }
    moves->runs[moves->run_count++] = run;
}

/* Gives the place of a new part, whose layouts are NULL. */
static tl_status reserve_part(struct moves *moves, size_t *place)
{
    if (!moves->sources && !(moves->sources = malloc(sizeof(tl_layout *[2][TL_MAX_PARTS]))))
        return FAIL_NO_MEMORY("a group");
    moves->destinations = moves->sources + TL_MAX_PARTS;
    assert(moves->part_count < TL_MAX_PARTS);
    *place = moves->part_count++;
    moves->sources[*place] = moves->destinations[*place] = NULL;
    return TL_OK;
}

static tl_status make_grid(tl_peer *owner, const struct view *view, const struct rows *rows,
                           int side, tl_layout **grid)
{
    tl_axis axes[TL_MAX_DIMENSIONS];
    uint64_t size = rows->length * tl_dtype_size(view->dtype), before = 0, after = size;
    for (unsigned i = 0; i < rows->rank; i++) {
        uint64_t stride = rows->axes[i].strides[side];
        axes[i] = (tl_axis){rows->axes[i].count, (int64_t)stride};
        *(axes[i].stride < 0 ? &before : &after) += (axes[i].count - 1) * magnitude(stride);
    }
    tl_layout *block = NULL;
    tl_run whole = {view->start - before, before + after, 0, 1};
    tl_status status = tl_layout_create(owner, view->region, &whole, 1, &block)
                           ?: tl_layout_reshard(block, before, size, axes, rows->rank, grid);
    tl_layout_release(block);
    return status;
}

void moves_add(struct moves *moves, const struct view *to, const struct view *from,
               const struct box *box)
{
    struct rows rows = rows_of(to, from, box);
    struct rows_axis outer = rows.rank ? rows.axes[0] : (struct rows_axis){1};
    uint64_t size = rows.length * tl_dtype_size(to->dtype);
    size_t place;
    if (moves->status)
        return;
    if (rows.rank <= 1 && (int64_t)(outer.strides[TO] | outer.strides[FROM]) >= 0 &&
        (size >= SHORT_ROW_BYTES || outer.count < MANY_ROWS))
        add_run(moves, (struct paired_run){{to->region, from->region},
                                           {to->start, from->start},
                                           {outer.strides[TO], outer.strides[FROM]},
                                           size,
                                           outer.count});
    else
        moves->status = reserve_part(moves, &place)
                            ?: make_grid(moves->from, from, &rows, FROM, &moves->sources[place])
                            ?: make_grid(moves->to, to, &rows, TO, &moves->destinations[place]);
}

void moves_add_bytes(struct moves *moves, const struct view *to, const struct view *from,
                     uint64_t size)
{
    if (!moves->status)
        add_run(moves, (struct paired_run){{to->region, from->region},
                                           {to->start, from->start},
                                           .size = size,
                                           .count = 1});
}

static tl_status list_runs(const struct moves *moves, tl_peer *owner, int side, tl_layout **layout)
{
    const struct paired_run *runs = moves->runs;
    const ptrdiff_t step = sizeof *runs;
    tl_run_columns columns = {{&runs->region[side], step},
                              {&runs->start[side], step},
                              {&runs->size, step},
                              {&runs->stride[side], step},
                              {&runs->count, step}};
    return tl_layout_from_columns(owner, &columns, moves->run_count, layout);
}

tl_status moves_finish(struct moves *moves, tl_transfer **transfer)
{
    tl_status status = moves->status;
    size_t place;
    *transfer = NULL;
    if (!status && moves->run_count)
        status = reserve_part(moves, &place)
                     ?: list_runs(moves, moves->from, FROM, &moves->sources[place])
                     ?: list_runs(moves, moves->to, TO, &moves->destinations[place]);
    if (!status && moves->part_count == 1)
        status = tl_transfer_create(*moves->sources, *moves->destinations, transfer);
    else if (!status && moves->part_count)
        status = tl_transfer_create_group(moves->sources, moves->destinations, moves->part_count,
                                          transfer);
    for (size_t i = 0; i < moves->part_count; i++) {
        tl_layout_release(moves->sources[i]);
        tl_layout_release(moves->destinations[i]);
    }
    free(moves->sources);
    free(moves->runs);
    *moves = (struct moves){moves->from, moves->to};
    return status;
}

tl_status moves_run(struct moves *moves)
{
    tl_transfer *copy;
    tl_status status = moves_finish(moves, &copy);
    if (copy)
        status = tl_transfer_post(copy) ?: tl_transfer_wait(copy, TL_FOREVER);
    tl_transfer_release(copy);
    return status;
}
