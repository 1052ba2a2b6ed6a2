/* Copying a matrix of small elements between any two strided forms. */
#pragma once

#include <stddef.h>

struct matrix {
    char *start;
    ptrdiff_t row_stride, column_stride;
};

/* It is fastest for a transpose: `from` has whole rows, and `to` whole columns. */
void copy_matrix(struct matrix to, struct matrix from, size_t rows, size_t columns, size_t size);
