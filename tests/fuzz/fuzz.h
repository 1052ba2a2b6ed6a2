/* A target takes any bytes, and must neither crash, leak nor hang. libFuzzer or replay.c calls it.
 */
#pragma once

#include "platform/bytes.h"
#include "support/check.h"

#pragma GCC visibility push(default)
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
#pragma GCC visibility pop

/* Up to `size` more bytes of the input. */
static inline struct reader read_part(struct reader *input, size_t size)
{
    size = MIN(size, input->left);
    return (struct reader){read_span(input, size), size};
}
