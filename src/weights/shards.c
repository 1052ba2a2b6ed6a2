#include "weights/shards.h"

#include "platform/text.h"

#include <inttypes.h>

#define ARRAYS 4 /* of a shard */
#define MOST_BYTES ((uint64_t)1 << 56)

tl_status shards_reserve(struct shards *shards, size_t count, size_t dimensions, size_t name_bytes)
{
    *shards = (struct shards){0};
    shards->at = malloc(count * (sizeof *shards->at + 1) + dimensions * ARRAYS * sizeof(uint64_t) +
                        name_bytes + 1);
    if (!shards->at)
        return FAIL_NO_MEMORY("a list of tensors");
    shards->next_number = (uint64_t *)(shards->at + count);
    shards->next_name = (char *)(shards->next_number + dimensions * ARRAYS);
    return TL_OK;
}

void shards_free(struct shards *shards)
{
    free(shards->at);
    *shards = (struct shards){0};
}

static tl_status check_box(const struct shard *shard)
{
    char box[BOX_TEXT_SIZE], full[BOX_TEXT_SIZE];
    uint64_t bytes = tl_dtype_size(shard->dtype);
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        uint64_t size = shard->full_shape[axis];
        if (shard->shape[axis] > size || shard->offset[axis] > size - shard->shape[axis])
            return FAIL(TL_ERR_INVALID, "the shard %s of '%s' lies outside its shape, %s",
                        box_format(shard->rank, shard->offset, shard->shape, box), shard->name,
                        box_format(shard->rank, NULL, shard->full_shape, full));
        if (__builtin_mul_overflow(bytes, size ?: 1, &bytes) || bytes > MOST_BYTES)
            return FAIL(TL_ERR_LIMIT,
                        "'%s' has the shape %s, and a tensor holds at most 2^56 bytes", shard->name,
                        box_format(shard->rank, NULL, shard->full_shape, full));
    }
    return TL_OK;
}

tl_status shards_add(struct shards *shards, const tl_tensor *tensor, size_t name_length)
{
    size_t rank = tensor->rank;
    assert(rank <= TL_MAX_DIMENSIONS);
    uint64_t *full_shape = shards->next_number, *offset = full_shape + rank, *shape = offset + rank;
    int64_t *strides = (int64_t *)(shape + rank);
    uint64_t packed = tl_dtype_size(tensor->dtype);
    for (size_t axis = rank; axis--; packed *= shape[axis]) {
        shape[axis] = tensor->shape[axis];
        full_shape[axis] = (tensor->full_shape ?: tensor->shape)[axis];
        offset[axis] = tensor->offset ? tensor->offset[axis] : 0;
        /* Frameworks leave any value in the stride of a single element. */
        strides[axis] =
            tensor->strides && shape[axis] > 1 ? tensor->strides[axis] : (int64_t)packed;
    }
    char *name = memcpy(shards->next_name, tensor->name, name_length);
    name[name_length] = '\0';
    struct shard *shard = &shards->at[shards->count];
    *shard = (struct shard){name,
                            full_shape,
                            offset,
                            shape,
                            strides,
                            .dtype = tensor->dtype,
                            .rank = (unsigned)rank,
                            .gpu = TL_REGION_GPU(tensor->flags)};
    tl_status status = tl_dtype_size(shard->dtype)
                           ? check_box(shard)
                           : FAIL(TL_ERR_INVALID, "'%s' has no dtype that Towline knows", name);
    if (!status) {
        shards->count++;
        shards->next_number += ARRAYS * rank;
        shards->next_name += name_length + 1;
    }
    return status;
}

struct box shard_box(const struct shard *shard)
{
    struct box box = {shard->rank};
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        box.offset[axis] = shard->offset[axis];
        box.shape[axis] = shard->shape[axis];
    }
    return box;
}

uint64_t box_volume(const struct box *box)
{
    uint64_t volume = 1;
    for (unsigned axis = 0; axis < box->rank; axis++)
        volume *= box->shape[axis];
    return volume;
}

bool box_meets(const struct box *box, const struct shard *shard)
{
    for (unsigned axis = 0; axis < box->rank; axis++) {
        if (MAX(box->offset[axis], shard->offset[axis]) >=
            MIN(box->offset[axis] + box->shape[axis], shard->offset[axis] + shard->shape[axis]))
            return false;
    }
    return true;
}

bool box_is_within(const struct box *box, const struct shard *shard)
{
    for (unsigned axis = 0; axis < box->rank; axis++) {
        uint64_t skipped = box->offset[axis] - shard->offset[axis];
        if (skipped > shard->shape[axis] || box->shape[axis] > shard->shape[axis] - skipped)
            return false;
    }
    return true;
}

void box_halve(const struct box *box, struct box halves[2])
{
    unsigned axis = 0;
    while (box->shape[axis] == 1)
        axis++;
    halves[0] = halves[1] = *box;
    halves[0].shape[axis] /= 2;
    halves[1].offset[axis] += halves[0].shape[axis];
    halves[1].shape[axis] -= halves[0].shape[axis];
}

const char *box_format(unsigned rank, const uint64_t *offset, const uint64_t *shape,
                       char text[BOX_TEXT_SIZE])
{
    memcpy(text, "[", sizeof "[");
    for (unsigned axis = 0; axis < rank; axis++) {
        text_append(text, BOX_TEXT_SIZE, "%s", axis ? ", " : "");
        if (offset)
            text_append(text, BOX_TEXT_SIZE, "%" PRIu64 ":", offset[axis]);
        text_append(text, BOX_TEXT_SIZE, "%" PRIu64, shape[axis] + (offset ? offset[axis] : 0));
    }
    text_append(text, BOX_TEXT_SIZE, "]");
    return text;
}
