/* Descriptor lists. A serialised one is a header, the rows, each text's length, and the texts. */
#include "agent.h"

#include <endian.h>

#define MAGIC "TLD1"

struct __attribute__((packed)) header {
    char magic[4];
    uint8_t kind, memory;
    uint64_t count;
};

const char *nx_memory_name(nx_memory memory)
{
    static const char *const names[] = {"DRAM_SEG", "VRAM_SEG", "BLK_SEG", "OBJ_SEG", "FILE_SEG"};
    return (unsigned)memory < COUNT_OF(names) ? names[memory] : NULL;
}

nx_status memory_check(nx_memory memory)
{
    return nx_memory_name(memory)
               ? NX_SUCCESS
               : REFUSE(NX_ERR_INVALID_PARAM, "%d is not a memory type", (int)memory);
}

nx_status text_copy(nx_text text, char **copy)
{
    if (memchr(text.bytes, 0, text.size))
        return REFUSE(NX_ERR_INVALID_PARAM, "the name '%s...' has a zero byte", text.bytes);
    return (*copy = strndup(text.bytes, text.size)) ? NX_SUCCESS : OUT_OF_MEMORY();
}

tl_status descs_to_layout(const nx_descs *descs, tl_peer *owner, const tl_region_id *regions,
                          tl_layout **layout)
{
    static const uint64_t zero = TL_BY_ADDRESS, one = 1, no_rows[5];
    const uint64_t *first = descs->count ? descs->first : no_rows;
    ptrdiff_t step = (ptrdiff_t)descs->step;
    tl_run_columns columns = {{&zero}, {first, step}, {first + 1, step}, {&zero}, {&one}};
    if (regions)
        columns.region = (tl_column){regions, sizeof *regions};
    if (descs->is_strided) {
        columns.stride = (tl_column){first + 3, step};
        columns.count = (tl_column){first + 4, step};
    }
    return tl_layout_from_columns(owner, &columns, descs->count, layout);
}

static char *put_number(char *at, uint64_t number)
{
    number = htole64(number);
    return mempcpy(at, &number, sizeof number);
}

static uint64_t take_number(const char **at)
{
    uint64_t number;
    memcpy(&number, *at, sizeof number);
    *at += sizeof number;
    return le64toh(number);
}

static size_t row_size(nx_list_kind kind)
{
    return sizeof(nx_desc) + (kind == NX_XFER_LIST ? 0 : sizeof(uint64_t));
}

nx_status nx_descs_serialize(const nx_descs *descs, nx_list_kind kind, void **bytes, size_t *size)
{
    TRY(memory_check(descs->memory));
    size_t texts = kind == NX_XFER_LIST ? 0 : descs->count;
    *size = sizeof(struct header) + descs->count * row_size(kind);
    for (size_t row = 0; row < texts; row++)
        *size += text_at(descs, row).size;
    if (!(*bytes = malloc(*size)))
        return OUT_OF_MEMORY();
    struct header header = {.kind = kind, .memory = descs->memory, .count = htole64(descs->count)};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    char *at = mempcpy(*bytes, &header, sizeof header);
    for (size_t row = 0; row < descs->count; row++) {
        const nx_desc *desc = desc_at(descs, row);
        at = put_number(put_number(put_number(at, desc->address), desc->length), desc->device);
    }
    char *text_end = at + texts * sizeof(uint64_t);
    for (size_t row = 0; row < texts; row++) {
        nx_text text = text_at(descs, row);
        at = put_number(at, text.size);
        text_end = mempcpy(text_end, text.bytes, text.size);
    }
    return NX_SUCCESS;
}

static bool fills_exactly(const nx_descs_reader *reader, size_t left)
{
    const char *length = reader->length;
    for (size_t row = 0; reader->kind != NX_XFER_LIST && row < reader->count; row++) {
        if (__builtin_sub_overflow(left, take_number(&length), &left))
            return false;
    }
    return !left;
}

nx_status nx_descs_open(const void *bytes, size_t size, nx_descs_reader *reader)
{
    struct header header = {0};
    if (size >= sizeof header)
        memcpy(&header, bytes, sizeof header);
    if (memcmp(header.magic, MAGIC, sizeof header.magic) != 0 || header.kind > NX_REMOTE_LIST ||
        header.memory > NX_FILE)
        return REFUSE(NX_ERR_MISMATCH, "these bytes are not a descriptor list of Towline's");
    uint64_t count = le64toh(header.count);
    size_t left = size - sizeof header, each = row_size(header.kind);
    if (count <= left / each) {
        const char *rows = (const char *)bytes + sizeof header;
        *reader = (nx_descs_reader){
            header.kind,        header.memory, count, rows, rows + count * sizeof(nx_desc),
            rows + count * each};
        if (fills_exactly(reader, left - count * each))
            return NX_SUCCESS;
    }
    return REFUSE(NX_ERR_MISMATCH, "the descriptor list's length is wrong");
}

bool nx_descs_next(nx_descs_reader *reader, nx_desc *desc, nx_text *text)
{
    if (!reader->count)
        return false;
    reader->count--;
    desc->address = take_number(&reader->row);
    desc->length = take_number(&reader->row);
    desc->device = take_number(&reader->row);
    *text =
        (nx_text){reader->text, reader->kind == NX_XFER_LIST ? 0 : take_number(&reader->length)};
    reader->text += text->size;
    return true;
}
