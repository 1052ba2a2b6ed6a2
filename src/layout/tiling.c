#include "layout/tiling.h"

#include "platform/copy.h"
#include "platform/copy_matrix.h"
#include "platform/vector.h"

#include <string.h>

bool tiling_measure(const struct tiling *tiling, const struct pieces *tiles, uint64_t *before,
                    uint64_t *after)
{
    uint64_t bytes = tiling->size;
    *before = 0;
    *after = tiling->size;
    for (const struct axis *axis = tiling->axes; axis < tiling->axes + tiling->rank; axis++) {
        uint64_t reach, *side = (int64_t)axis->stride < 0 ? before : after;
        if (__builtin_mul_overflow(axis->count - 1, magnitude(axis->stride), &reach) ||
            __builtin_add_overflow(*side, reach, side) ||
            __builtin_mul_overflow(bytes, axis->count, &bytes))
            return false;
    }
    for (size_t i = 0; i < tiles->count; i++) {
        uint64_t start = i ? 0 : tiling->start;
        if (start > bytes || tiles->at[i].size > bytes - start)
            return false;
    }
    return (bytes | *before | *after) <= INT64_MAX;
}

/* A tiling's axes, with how far a step along each goes in the staging buffer. */
struct walk {
    uint64_t size;
    unsigned rank;
    bool packs;
    struct axis axes[TL_MAX_AXES];
    uint64_t steps[TL_MAX_AXES];
};

/* Copies all that the axes from `axis` on span. Each matrix has the last axis, along which the
 * buffer is dense, and `dense`, along which the memory is most nearly so. */
static void copy_box(const struct walk *walk, unsigned axis, unsigned dense, uint64_t address,
                     char *staging)
{
    const unsigned last = walk->rank - 1;
    if (axis < last) {
        for (uint64_t i = 0; i < (axis == dense ? 1 : walk->axes[axis].count); i++)
            copy_box(walk, axis + 1, dense, address + i * walk->axes[axis].stride,
                     staging + i * walk->steps[axis]);
        return;
    }
    char *memory = (char *)(uintptr_t)address;
    size_t length = walk->axes[last].count, lines = dense == last ? 1 : walk->axes[dense].count;
    ptrdiff_t along = (ptrdiff_t)walk->axes[last].stride, size = (ptrdiff_t)walk->size;
    ptrdiff_t across = (ptrdiff_t)walk->axes[dense].stride, step = (ptrdiff_t)walk->steps[dense];
    if (walk->packs)
        copy_matrix((struct matrix){staging, size, step}, (struct matrix){memory, along, across},
                    length, lines, walk->size);
    else
        copy_matrix((struct matrix){memory, across, along}, (struct matrix){staging, step, size},
                    lines, length, walk->size);
}

/* The first `count` steps along `axis`. */
static void copy_steps(struct walk *walk, unsigned axis, uint64_t count, uint64_t address,
                       char *staging)
{
    uint64_t whole = walk->axes[axis].count;
    walk->axes[axis].count = count;
    unsigned dense = walk->rank - 1;
    for (unsigned i = axis; i < walk->rank; i++) {
        if (walk->axes[i].count > 1 &&
            magnitude(walk->axes[i].stride) < magnitude(walk->axes[dense].stride))
            dense = i;
    }
    copy_box(walk, axis, dense, address, staging);
    walk->axes[axis].count = whole;
}

/* Some bytes of what the axes from `axis` on span: part of a step, whole ones, and part of another.
 */
static void copy_range(struct walk *walk, unsigned axis, uint64_t address, uint64_t start,
                       uint64_t bytes, char *staging)
{
    if (axis == walk->rank) {
        char *memory = (char *)(uintptr_t)(address + start);
        memcpy(walk->packs ? staging : memory, walk->packs ? memory : staging, bytes);
        return;
    }
    const uint64_t step = walk->steps[axis];
    for (uint64_t taken; bytes; start += taken, staging += taken, bytes -= taken) {
        uint64_t at = address + start / step * walk->axes[axis].stride, skip = start % step;
        bool is_part = skip || bytes < step;
        taken = is_part ? MIN(bytes, step - skip) : bytes - bytes % step;
        if (is_part)
            copy_range(walk, axis + 1, at, skip, taken, staging);
        else
            copy_steps(walk, axis, taken / step, at, staging);
    }
}

/* A guarded copy takes lists. */
static bool copy_listed(const struct tiling *tiling, struct piece tile, uint64_t start,
                        char *staging, bool packs)
{
    struct grid grid = tiling_grid(tiling);
    struct pieces pieces;
    struct iovec parts[MAX_PIECES], whole;
    for (tl_vector staged = vector_of(&whole, staging, tile.size); staged.bytes;) {
        tile.size = MIN(staged.bytes, (MAX_PIECES - 1) * MIN(grid.size, STAGING_BYTES));
        pieces.count = 0;
        grid_list(&grid, tile, start, &pieces);
        for (size_t i = 0; i < pieces.count; i++)
            parts[i] = (struct iovec){(void *)(uintptr_t)pieces.at[i].address, pieces.at[i].size};
        tl_vector memory = {parts, pieces.count, tile.size, .is_file_backed = true};
        start += copy_vector(packs ? &staged : &memory, packs ? &memory : &staged, SIZE_MAX);
        if (memory.has_faulted)
            return false;
    }
    return true;
}

bool tiling_copy(const struct tiling *tiling, const struct pieces *tiles, char *staging, bool packs,
                 bool is_file_backed)
{
    struct walk walk = {tiling->size, tiling->rank, packs};
    memcpy(walk.axes, tiling->axes, sizeof walk.axes);
    uint64_t step = tiling->size;
    for (unsigned axis = tiling->rank; axis--; step *= walk.axes[axis].count)
        walk.steps[axis] = step;
    for (size_t i = 0; i < tiles->count; staging += tiles->at[i++].size) {
        uint64_t start = i ? 0 : tiling->start;
        if (!is_file_backed)
            copy_range(&walk, 0, tiles->at[i].address, start, tiles->at[i].size, staging);
        else if (!copy_listed(tiling, tiles->at[i], start, staging, packs))
            return false;
    }
    return true;
}
