#include "wire/frames.h"

#include "platform/text.h"

#define MAGIC 0x4e4c5754 /* "TWLN" */
#define PROTOCOL_VERSION 5
#define GRID_MARK 0x8000 /* with a rank, in place of a list's count */

static void write_preamble(uint8_t **next)
{
    write_u32(next, MAGIC);
    write_u16(next, PROTOCOL_VERSION);
}

static bool read_preamble(struct reader *reader)
{
    return read_u32(reader) == MAGIC && read_u16(reader) == PROTOCOL_VERSION;
}

void hello_encode(uint8_t bytes[HELLO_SIZE], const struct hello *hello)
{
    uint8_t *next = memset(bytes, 0, HELLO_SIZE);
    write_preamble(&next);
    write_bytes(&next, hello->target, sizeof hello->target);
    write_bytes(&next, hello->client_token, sizeof hello->client_token);
    write_bytes(&next, hello->dialler, sizeof hello->dialler);
    write_u64(&next, hello->attempt);
    write_u64(&next, hello->lost_attempt);
    write_u8(&next, hello->lane);
    write_u8(&next, hello->upgrade);
    write_u8(&next, strlen(hello->name));
    write_bytes(&next, hello->name, strlen(hello->name));
}

bool hello_decode(const uint8_t bytes[HELLO_SIZE], struct hello *hello)
{
    struct reader reader = {.next = bytes, .left = HELLO_SIZE};
    if (!read_preamble(&reader))
        return false;
    read_bytes(&reader, hello->target, sizeof hello->target);
    read_bytes(&reader, hello->client_token, sizeof hello->client_token);
    read_bytes(&reader, hello->dialler, sizeof hello->dialler);
    hello->attempt = read_u64(&reader);
    hello->lost_attempt = read_u64(&reader);
    hello->lane = read_u8(&reader);
    hello->upgrade = read_u8(&reader);
    size_t length = read_u8(&reader);
    read_bytes(&reader, hello->name, length);
    hello->name[length] = '\0';
    return hello->lane < MAX_LANES && text_is_name(hello->name, length);
}

void welcome_encode(uint8_t bytes[WELCOME_SIZE], const struct welcome *welcome)
{
    uint8_t *next = bytes;
    write_preamble(&next);
    write_u8(&next, welcome->answer);
    write_u8(&next, welcome->is_upgraded);
    write_bytes(&next, welcome->server_token, sizeof welcome->server_token);
    write_u64(&next, welcome->lost_queued);
}

bool welcome_decode(const uint8_t bytes[WELCOME_SIZE], struct welcome *welcome)
{
    struct reader reader = {.next = bytes, .left = WELCOME_SIZE};
    if (!read_preamble(&reader))
        return false;
    welcome->answer = read_u8(&reader);
    uint8_t is_upgraded = read_u8(&reader);
    welcome->is_upgraded = is_upgraded;
    read_bytes(&reader, welcome->server_token, sizeof welcome->server_token);
    welcome->lost_queued = read_u64(&reader);
    return is_upgraded <= 1 && welcome->answer <= ANSWER_FULL;
}

void frame_encode(uint8_t bytes[HEADER_SIZE], const struct frame *frame)
{
    uint8_t *next = bytes;
    write_u8(&next, frame->type);
    write_u8(&next, frame->flags);
    write_u16(&next, frame->refusal);
    write_u32(&next, frame->body_size);
    write_u64(&next, frame->value);
}

bool frame_decode(const uint8_t bytes[HEADER_SIZE], struct frame *frame)
{
    struct reader reader = {.next = bytes, .left = HEADER_SIZE};
    frame->type = read_u8(&reader);
    frame->flags = read_u8(&reader);
    unsigned refusal = read_u16(&reader);
    frame->refusal = (uint8_t)refusal;
    frame->body_size = read_u32(&reader);
    frame->value = read_u64(&reader);
    return refusal < REFUSAL_ABANDONED && frame->body_size <= MAX_BODY_SIZE;
}

/* Pieces of one region and size form a group, so that a typical block costs 8 bytes. */
void pieces_encode(uint8_t **cursor, const struct pieces *pieces)
{
    uint8_t *next = *cursor;
    write_u16(&next, pieces->count);
    for (const struct piece *piece = pieces->at, *end = piece + pieces->count; piece < end;) {
        const struct piece *first = piece;
        uint64_t key = first->key, size = first->size;
        write_u64(&next, key);
        write_u32(&next, size);
        uint8_t *group_count = next;
        for (next += 2; piece < end && piece->key == key && piece->size == size; piece++)
            write_u64(&next, piece->address);
        write_u16(&group_count, (uint64_t)(piece - first));
    }
    *cursor = next;
}

static void tiles_encode(uint8_t **next, const struct tiling *tiling, const struct pieces *tiles)
{
    write_u16(next, GRID_MARK | tiling->rank);
    write_u64(next, tiling->size);
    write_u64(next, tiling->start);
    for (unsigned axis = 0; axis < tiling->rank; axis++) {
        write_u64(next, tiling->axes[axis].count);
        write_u64(next, tiling->axes[axis].stride);
    }
    pieces_encode(next, tiles);
}

static bool list_decode(struct reader *reader, uint64_t bytes, struct pieces *pieces)
{
    size_t count = read_u16(reader);
    if (count > MAX_PIECES || bytes > MAX_REQUEST_BYTES)
        return false;
    uint64_t total = 0;
    for (struct piece *piece = pieces->at, *end = piece + count; piece < end;) {
        uint64_t key = read_u64(reader), size = read_u32(reader);
        size_t group = read_u16(reader);
        const uint8_t *addresses = read_span(reader, group * sizeof(uint64_t));
        if (!addresses || !size || !group || group > (size_t)(end - piece))
            return false;
        total += group * size;
        for (size_t i = 0; i < group; i++) {
            uint64_t address;
            memcpy(&address, addresses + i * sizeof address, sizeof address);
            *piece++ = (struct piece){key, le64toh(address), size};
        }
    }
    pieces->count = count;
    pieces->bytes = bytes;
    return !reader->overrun && total == bytes;
}

bool tiles_decode(struct reader *reader, uint64_t bytes, struct tiling *tiling,
                  struct pieces *tiles)
{
    tiling->rank = read_u16(reader) - GRID_MARK;
    tiling->size = read_u64(reader);
    tiling->start = read_u64(reader);
    if (tiling->rank > TL_MAX_AXES || !tiling->size)
        return false;
    for (struct axis *axis = tiling->axes; axis < tiling->axes + tiling->rank; axis++) {
        *axis = (struct axis){.count = read_u64(reader)};
        axis->stride = read_u64(reader);
        if (!axis->count)
            return false;
    }
    return list_decode(reader, bytes, tiles);
}

static bool tiles_expand(struct reader *reader, uint64_t bytes, struct pieces *pieces)
{
    struct tiling tiling;
    struct pieces tiles;
    if (!tiles_decode(reader, bytes, &tiling, &tiles))
        return false;
    struct grid grid = tiling_grid(&tiling);
    pieces->count = 0;
    pieces->bytes = bytes;
    for (size_t i = 0; i < tiles.count; i++) {
        if (!grid_list(&grid, tiles.at[i], i ? 0 : tiling.start, pieces))
            return false;
    }
    return true;
}

bool pieces_decode(struct reader *reader, uint64_t bytes, struct pieces *pieces)
{
    struct reader ahead = *reader;
    return (read_u16(&ahead) & GRID_MARK ? tiles_expand : list_decode)(reader, bytes, pieces);
}

bool regions_decode(struct reader *reader, struct pieces *regions)
{
    struct reader ahead = *reader;
    size_t count = read_u16(&ahead);
    return count && list_decode(reader, count, regions);
}

bool token_equal(const uint8_t a[TOKEN_SIZE], const uint8_t b[TOKEN_SIZE])
{
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < TOKEN_SIZE; i++)
        difference |= a[i] ^ b[i];
    return !difference;
}

void layout_encode(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                   struct pieces *scratch, uint8_t **next)
{
    const struct shape *shape = layout->shape;
    if (!shape || !shape->tile.rank || !bytes) {
        layout_walk(layout, cursor, bytes, scratch);
        pieces_encode(next, scratch);
        return;
    }
    struct tiling tiling;
    layout_walk_tiles(layout, cursor, bytes, &tiling, scratch);
    tiles_encode(next, &tiling, scratch);
}
