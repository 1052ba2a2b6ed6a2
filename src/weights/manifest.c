#include "weights/manifest.h"

#define MAGIC 0x574c5754 /* "TWLW" */
#define HEAD_SIZE 28
#define SHARD_SIZE 21 /* without its name and its dimensions */
#define DIMENSION_SIZE 32

static void write_shard(uint8_t **next, const struct shard *shard, const tl_region_id *regions)
{
    size_t length = strlen(shard->name);
    write_u16(next, length);
    write_bytes(next, shard->name, length);
    write_u8(next, shard->dtype);
    write_u8(next, shard->rank);
    write_u8(next, shard->region ? (uint8_t)(shard->gpu + 1) : 0);
    write_u64(next, shard->region ? regions[shard->source] : 0);
    write_u64(next, shard->start);
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        write_u64(next, shard->full_shape[axis]);
        write_u64(next, shard->offset[axis]);
        write_u64(next, shard->shape[axis]);
        write_u64(next, (uint64_t)shard->strides[axis]);
    }
}

static tl_status export_regions(tl_agent *agent, const tl_region_id *regions, size_t count,
                                tl_region_id cast_slots, struct iovec *metadata)
{
    tl_region_id *all = malloc((count + 1) * sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY("a manifest");
    memcpy(all, regions, count * sizeof *all);
    all[count] = cast_slots;
    tl_status status = tl_metadata_export_partial(agent, all, count + (cast_slots != 0),
                                                  &metadata->iov_base, &metadata->iov_len);
    free(all);
    return status;
}

tl_status manifest_encode(tl_agent *agent, const struct shard *const *shards, size_t count,
                          const tl_region_id *regions, size_t region_count, tl_region_id cast_slots,
                          struct iovec *encoded)
{
    struct iovec metadata;
    tl_status status = export_regions(agent, regions, region_count, cast_slots, &metadata);
    if (status)
        return status;
    size_t dimensions = 0, name_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        dimensions += shards[i]->rank;
        name_bytes += strlen(shards[i]->name);
    }
    encoded->iov_len = HEAD_SIZE + count * SHARD_SIZE + dimensions * DIMENSION_SIZE + name_bytes +
                       metadata.iov_len;
    uint8_t *next = encoded->iov_base = malloc(encoded->iov_len);
    if (next) {
        write_u32(&next, MAGIC);
        write_u32(&next, count);
        write_u32(&next, dimensions);
        write_u64(&next, name_bytes);
        write_u64(&next, cast_slots);
        for (size_t i = 0; i < count; i++)
            write_shard(&next, shards[i], regions);
        write_bytes(&next, metadata.iov_base, metadata.iov_len);
    }
    free(metadata.iov_base);
    return next ? TL_OK : FAIL_NO_MEMORY("a manifest");
}

/* What the head has promised, and the shards so far have left. */
struct room {
    uint64_t dimensions, name_bytes;
};

static bool read_shard(struct reader *reader, struct room *room, struct shards *shards)
{
    uint64_t full_shape[TL_MAX_DIMENSIONS], offset[TL_MAX_DIMENSIONS], shape[TL_MAX_DIMENSIONS];
    int64_t strides[TL_MAX_DIMENSIONS];
    tl_tensor tensor = {.shape = shape, strides, full_shape, offset};
    size_t length = read_u16(reader);
    tensor.name = (const char *)read_span(reader, length);
    tensor.dtype = read_u8(reader);
    tensor.rank = read_u8(reader);
    tensor.flags = (uint32_t)read_u8(reader) << 8;
    tl_region_id region = read_u64(reader);
    uint64_t start = read_u64(reader);
    if (tensor.rank > MIN(TL_MAX_DIMENSIONS, room->dimensions) || length > room->name_bytes)
        return false;
    room->dimensions -= tensor.rank;
    room->name_bytes -= length;
    for (size_t axis = 0; axis < tensor.rank; axis++) {
        full_shape[axis] = read_u64(reader);
        offset[axis] = read_u64(reader);
        shape[axis] = read_u64(reader);
        strides[axis] = (int64_t)read_u64(reader);
    }
    if (reader->overrun || shards_add(shards, &tensor, length))
        return false;
    shards->at[shards->count - 1].region = region;
    shards->at[shards->count - 1].start = start;
    return true;
}

tl_status manifest_decode(struct manifest *manifest, const void *bytes, size_t size)
{
    struct reader reader = {bytes, size};
    *manifest = (struct manifest){0};
    bool is_sound = read_u32(&reader) == MAGIC;
    uint64_t count = read_u32(&reader);
    struct room room = {read_u32(&reader)};
    room.name_bytes = read_u64(&reader);
    manifest->cast_slots = read_u64(&reader);
    is_sound &= !reader.overrun && count <= TL_MAX_TENSORS && room.name_bytes <= size &&
                count * SHARD_SIZE + room.dimensions * DIMENSION_SIZE + room.name_bytes <= size;
    if (is_sound && shards_reserve(&manifest->shards, count, room.dimensions, room.name_bytes))
        return TL_ERR_NO_MEMORY;
    while (is_sound && manifest->shards.count < count)
        is_sound = read_shard(&reader, &room, &manifest->shards);
    manifest->metadata = reader.next;
    manifest->metadata_size = reader.left;
    return is_sound ? TL_OK : FAIL(TL_ERR_PROTOCOL, "its list of tensors is malformed");
}
