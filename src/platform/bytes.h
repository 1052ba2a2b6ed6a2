/* Little-endian encoding. A reader that runs out yields zeros and remembers it, so a parser checks
 * once, at its end. A writer's caller has sized the buffer. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct reader {
    const uint8_t *next;
    size_t left;
    bool overrun;
};

/* Takes the next `size` bytes in place, or returns NULL if fewer are left. */
static inline const uint8_t *read_span(struct reader *reader, size_t size)
{
    if (size > reader->left) {
        reader->overrun = true;
        reader->left = 0;
        return NULL;
    }
    const uint8_t *span = reader->next;
    reader->next += size;
    reader->left -= size;
    return span;
}

static inline void read_bytes(struct reader *reader, void *into, size_t size)
{
    const uint8_t *span = read_span(reader, size);
    if (span)
        memcpy(into, span, size);
    else
        memset(into, 0, size);
}

static inline uint64_t read_integer(struct reader *reader, size_t width)
{
    uint64_t value = 0;
    read_bytes(reader, &value, width);
    return le64toh(value);
}

static inline void write_bytes(uint8_t **next, const void *from, size_t size)
{
    memcpy(*next, from, size);
    *next += size;
}

static inline void write_integer(uint8_t **next, uint64_t value, size_t width)
{
    value = htole64(value);
    write_bytes(next, &value, width);
}

#define read_u8(reader) ((uint8_t)read_integer(reader, 1))
#define read_u16(reader) ((uint16_t)read_integer(reader, 2))
#define read_u32(reader) ((uint32_t)read_integer(reader, 4))
#define read_u64(reader) read_integer(reader, 8)
#define write_u8(next, value) write_integer(next, value, 1)
#define write_u16(next, value) write_integer(next, value, 2)
#define write_u32(next, value) write_integer(next, value, 4)
#define write_u64(next, value) write_integer(next, value, 8)
