#include "layout/grid.h"

#include "platform/util.h"

/* Fills in each axis's position, and returns how far into its piece the byte lies. */
static uint64_t seek(const struct grid *grid, uint64_t start, uint64_t *positions)
{
    uint64_t number = start < grid->size ? 0 : start / grid->size;
    uint64_t skip = start - number * grid->size;
    for (unsigned axis = grid->rank; axis--;) {
        uint64_t count = grid->axes[axis].count;
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): an axis's count is never 0 */
        uint64_t carry = number < count ? 0 : number / count;
        positions[axis] = number - carry * count;
        number = carry;
    }
    return skip;
}

static uint64_t offset_of(const struct axis *axes, unsigned rank, const uint64_t *positions)
{
    uint64_t offset = 0;
    for (unsigned axis = 0; axis < rank; axis++)
        offset += axis_offset(&axes[axis], positions[axis]);
    return offset;
}

struct piece grid_piece(const struct grid *grid, struct piece origin, uint64_t start)
{
    uint64_t positions[TL_MAX_AXES], skip = seek(grid, start, positions);
    uint64_t offset = offset_of(grid->axes, grid->rank, positions) + skip;
    return (struct piece){origin.key, origin.address + offset, grid->size - skip};
}

bool grid_list(const struct grid *grid, struct piece origin, uint64_t start, struct pieces *pieces)
{
    const unsigned last = grid->rank ? grid->rank - 1 : 0;
    const struct axis row = grid->rank ? grid->axes[last] : (struct axis){.count = 1};
    const uint64_t size = grid->size;
    uint64_t positions[TL_MAX_AXES];
    positions[last] = 0;
    uint64_t skip = seek(grid, start, positions), left = origin.size;
    struct piece *next = pieces->at + pieces->count, *end = pieces->at + MAX_PIECES;
    for (uint64_t position = positions[last];; position = 0) {
        uint64_t base = origin.address + offset_of(grid->axes, last, positions);
        /* Whole pieces but the last need no checks. */
        uint64_t whole = skip ? 0 : MIN(row.count - position, (uint64_t)(end - next));
        if ((unsigned __int128)whole * size >= left)
            whole = (left - 1) / size;
        left -= whole * size;
        for (whole += position; position < whole; position++)
            *next++ = (struct piece){origin.key, base + axis_offset(&row, position), size};
        for (; position < row.count; position++, skip = 0) {
            if (next == end)
                return false;
            uint64_t taken = MIN(size - skip, left);
            *next++ = (struct piece){origin.key, base + axis_offset(&row, position) + skip, taken};
            if (!(left -= taken)) {
                pieces->count = (size_t)(next - pieces->at);
                return true;
            }
        }
        for (unsigned axis = last; axis--; positions[axis] = 0) {
            if (++positions[axis] < grid->axes[axis].count)
                break;
        }
    }
}
