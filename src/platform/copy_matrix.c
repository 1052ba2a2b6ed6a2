/* A transpose goes a square of cache lines at a time, so that each line is touched once: with
 * strides that are powers of two, none would still be cached at a second touch. */
#include "platform/copy_matrix.h"

#include "platform/util.h"

#include <stdbool.h>
#include <string.h>

#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR 16 /* bytes: what every processor that we build for has */

typedef uint8_t bytes16 __attribute__((vector_size(VECTOR)));

/* Where byte `i` comes from when the elements in one half of two vectors are interleaved. */
#define FROM(i, size, half) \
    ((i) / (size) % 2 * VECTOR + (half) * (VECTOR / 2) + (i) / (size) / 2 * (size) + (i) % (size))
#define FOUR(i, ...)                                                              \
    FROM(i, __VA_ARGS__), FROM((i) + 1, __VA_ARGS__), FROM((i) + 2, __VA_ARGS__), \
        FROM((i) + 3, __VA_ARGS__)
#define ORDER(...) \
    FOUR(0, __VA_ARGS__), FOUR(4, __VA_ARGS__), FOUR(8, __VA_ARGS__), FOUR(12, __VA_ARGS__)
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, ORDER(__VA_ARGS__))
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bytes16){ORDER(__VA_ARGS__)})
#endif
#define INTERLEAVE(a, b, size, half)        \
    ((size) == 1   ? SHUFFLE(a, b, 1, half) \
     : (size) == 2 ? SHUFFLE(a, b, 2, half) \
     : (size) == 4 ? SHUFFLE(a, b, 4, half) \
                   : SHUFFLE(a, b, 8, half))

/* A square of one vector's width, into rows that are a cache line apart. */
ALWAYS_INLINE void transpose_vectors(char *to, const char *from, size_t size)
{
    const size_t count = VECTOR / size;
    bytes16 rows[VECTOR], next[VECTOR];
    UNROLLED
    for (size_t i = 0; i < count; i++)
        memcpy(&rows[i], from + i * CACHE_LINE, VECTOR);
    UNROLLED
    for (size_t step = 1; step < count; step *= 2) {
        UNROLLED
        for (size_t i = 0; i < count / 2; i++) {
            next[2 * i] = INTERLEAVE(rows[i], rows[i + count / 2], size, 0);
            next[2 * i + 1] = INTERLEAVE(rows[i], rows[i + count / 2], size, 1);
        }
        UNROLLED
        for (size_t i = 0; i < count; i++)
            rows[i] = next[i];
    }
    UNROLLED
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * CACHE_LINE, &rows[i], VECTOR);
}

static inline struct matrix part_of(struct matrix matrix, size_t row, size_t column)
{
    matrix.start += (ptrdiff_t)row * matrix.row_stride + (ptrdiff_t)column * matrix.column_stride;
    return matrix;
}

/* `next` is where the square after this one is read. */
ALWAYS_INLINE void transpose_square(struct matrix to, struct matrix from, const char *next,
                                    size_t size)
{
    const size_t side = CACHE_LINE / size;
    _Alignas(CACHE_LINE) char in[CACHE_LINE][CACHE_LINE], out[CACHE_LINE][CACHE_LINE];
    for (size_t row = 0; row < side; row++) {
        memcpy(in[row], part_of(from, row, 0).start, CACHE_LINE);
        __builtin_prefetch(next + (ptrdiff_t)row * from.row_stride, 0, 2);
    }
    for (size_t row = 0; row < side; row += VECTOR / size) {
        for (size_t column = 0; column < side; column += VECTOR / size)
            transpose_vectors(&out[column][row * size], &in[row][column * size], size);
    }
    for (size_t column = 0; column < side; column++)
        memcpy(part_of(to, 0, column).start, out[column], CACHE_LINE);
}

ALWAYS_INLINE void copy_elements(struct matrix to, struct matrix from, size_t rows, size_t columns,
                                 size_t size)
{
    /* The longer side is the inner loop, in stretches that stay cached for the next pass. */
    const size_t stretch = 256;
    if (rows > columns) {
        to = (struct matrix){to.start, to.column_stride, to.row_stride};
        from = (struct matrix){from.start, from.column_stride, from.row_stride};
        size_t longer = rows;
        rows = columns;
        columns = longer;
    }
    for (size_t first = 0; first < columns; first += stretch) {
        for (size_t row = 0; row < rows; row++) {
            for (size_t column = first; column < MIN(first + stretch, columns); column++)
                memcpy(part_of(to, row, column).start, part_of(from, row, column).start, size);
        }
    }
}

ALWAYS_INLINE void copy_sized(struct matrix to, struct matrix from, size_t rows, size_t columns,
                              size_t size)
{
    const size_t side = CACHE_LINE / size;
    bool is_transpose = from.column_stride == (ptrdiff_t)size && to.row_stride == (ptrdiff_t)size;
    size_t whole_rows = is_transpose ? rows - rows % side : 0;
    size_t whole_columns = columns - columns % side;
    for (size_t row = 0; row < whole_rows; row += side) {
        for (size_t column = 0; column < whole_columns; column += side) {
            struct matrix square = part_of(from, row, column);
            const char *next =
                row + side < whole_rows ? part_of(square, side, 0).start : square.start;
            transpose_square(part_of(to, row, column), square, next, size);
        }
    }
    if (whole_rows && whole_columns < columns)
        copy_elements(part_of(to, 0, whole_columns), part_of(from, 0, whole_columns), whole_rows,
                      columns - whole_columns, size);
    if (whole_rows < rows)
        copy_elements(part_of(to, whole_rows, 0), part_of(from, whole_rows, 0), rows - whole_rows,
                      columns, size);
}

void copy_matrix(struct matrix to, struct matrix from, size_t rows, size_t columns, size_t size)
{
    if (size == 1)
        copy_sized(to, from, rows, columns, 1);
    else if (size == 2)
        copy_sized(to, from, rows, columns, 2);
    else if (size == 4)
        copy_sized(to, from, rows, columns, 4);
    else if (size == 8)
        copy_sized(to, from, rows, columns, 8);
    else if (size == 16)
        copy_sized(to, from, rows, columns, 16);
    else
        copy_elements(to, from, rows, columns, size);
}
