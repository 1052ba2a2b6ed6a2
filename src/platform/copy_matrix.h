/* Copying a matrix of small elements between any two strided forms. */
#pragma once

#include <stddef.h>

struct matrix {
    char *start;
    ptrdiff_t row_stride, column_stride;
};

/* Copies elements of `size` bytes. The fastest case is a transpose, where the rows of `from` and
 * the columns of `to` are contiguous. */
void copy_matrix(struct matrix to, struct matrix from, size_t rows, size_t columns, size_t size);
