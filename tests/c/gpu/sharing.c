/* Mapping the device memory of another process, and of this one. */
#include "gpu/rig.h"
#include "platform/fd.h"

#include <fcntl.h>
#include <unistd.h>

#define SIZE MIB
#define CHUNK (128 * KIB)
#define SEED 5

/* A slice of an allocation on GPU 0, as a tensor is. */
struct tensor {
    enum standin_kind kind;
    uint64_t allocation, address, size;
    struct device_offer offer;
};

struct chunk_request {
    struct device_offer offer;
    struct device_chunk chunk;
    int fd;
};

static void make_tensor(struct node *node, void *argument)
{
    (void)node;
    struct tensor *tensor = argument;
    tensor->allocation = standin_alloc(0, tensor->kind, SIZE, CHUNK);
    tensor->address = tensor->allocation + CHUNK + 100;
    tensor->size = 5 * CHUNK;
    fill_pattern(standin_back_door(tensor->address), tensor->size, SEED);
    assert_ok(device_export(tensor->address, tensor->size, false, &tensor->offer));
}

static void export_again(struct node *node, void *argument)
{
    (void)node;
    struct tensor *tensor = argument;
    assert_ok(device_export(tensor->allocation, 1, false, &tensor->offer));
}

static void export_chunk(struct node *node, void *argument)
{
    (void)node;
    struct chunk_request *request = argument;
    assert_ok(device_export_chunk(&request->offer, request->chunk.address, &request->chunk,
                                  &request->fd));
    require(request->offer.sharing == SHARED_BY_FABRIC ? request->fd < 0
                                                       : fcntl(request->fd, F_GETFD) == FD_CLOEXEC);
    assert_int_equal(standin_count(STANDIN_CHUNK_HANDLES), 0);
}

static void check_zeroed(struct node *node, void *argument)
{
    (void)node;
    const struct tensor *tensor = argument;
    uint8_t *zeros = allocate(tensor->size);
    assert_same_bytes(standin_back_door(tensor->address), zeros, tensor->size);
    free(zeros);
}

/* An older HIP cannot export chunks, but imports those of a newer one. */
static struct tensor their_tensor(enum standin_kind kind)
{
    static const char *const newer_hip[] = {"env", "GPU_STANDIN=hip-7.14", NULL};
    struct tensor tensor = {kind};
    if (!them.pid)
        child_spawn(&them, kind == STANDIN_CHUNKS && !shares_chunks() ? newer_hip : NULL);
    CALL(&them, make_tensor, &tensor);
    return tensor;
}

/* From the child if there is one. The descriptor is for fd_close(). */
static struct chunk_request fetch_chunk(const struct tensor *tensor, uint64_t address)
{
    struct chunk_request request = {tensor->offer, {address}};
    if (!them.pid) {
        export_chunk(NULL, &request);
        return request;
    }
    CALL(&them, export_chunk, &request);
    if (request.fd < 0)
        return request;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", them.pid, request.fd);
    require((request.fd = FD_OPEN(open(path, O_RDWR | O_CLOEXEC))) >= 0);
    return request;
}

static struct device_mapping *import_all(const struct tensor *tensor, int gpu)
{
    struct device_mapping *mapping;
    assert_ok(device_import(&tensor->offer, gpu, &mapping));
    for (uint64_t wanted; (wanted = device_mapping_wants(mapping));) {
        struct chunk_request request = fetch_chunk(tensor, wanted);
        assert_ok(device_import_chunk(mapping, &request.chunk, request.fd));
        fd_close(&request.fd);
    }
    return mapping;
}

static uint64_t mapped_address(const struct device_mapping *mapping, const struct tensor *tensor)
{
    return device_mapping_base(mapping) + (tensor->address - tensor->offer.base);
}

static void assert_readable(const struct device_mapping *mapping, const struct tensor *tensor,
                            int gpu)
{
    uint64_t ours = standin_alloc(gpu, STANDIN_BLOCK, 2 * SIZE, 0);
    fill_pattern(standin_back_door(ours + SIZE), tensor->size, SEED);
    copy_on(gpu, ours, mapped_address(mapping, tensor), tensor->size);
    assert_same_bytes(standin_back_door(ours), standin_back_door(ours + SIZE), tensor->size);
    standin_free(ours);
}

static void read_and_write(enum standin_kind kind)
{
    for (int gpu = 0; gpu < STANDIN_GPUS; gpu++) {
        struct tensor tensor = their_tensor(kind);
        struct device_mapping *mapping = import_all(&tensor, gpu);
        assert_readable(mapping, &tensor, gpu);
        uint64_t zeros = standin_alloc(gpu, STANDIN_BLOCK, SIZE, 0);
        copy_on(gpu, mapped_address(mapping, &tensor), zeros, tensor.size);
        CALL(&them, check_zeroed, &tensor);
        standin_free(zeros);
        device_mapping_close(mapping);
    }
}

TEST(a_slice_of_a_block_is_read_and_written_from_either_gpu)
{
    read_and_write(STANDIN_BLOCK);
}

TEST(a_tensor_over_many_chunks_is_read_and_written_from_either_gpu)
{
    read_and_write(STANDIN_CHUNKS);
    struct tensor tensor = their_tensor(STANDIN_CHUNKS);
    assert_int_equal(tensor.offer.base, tensor.allocation + CHUNK);
    assert_int_equal(tensor.offer.size, 6 * CHUNK);
}

TEST(fabric_handles_are_plain_bytes_and_the_only_ones_for_another_host)
{
    struct device_offer offer;
    uint64_t block = standin_alloc(0, STANDIN_BLOCK, SIZE, 0);
    assert_fails(device_export(block, SIZE, true, &offer), TL_ERR_UNSUPPORTED, "no fabric handles");
    standin_free(block);
    if (!poses_as("cuda"))
        skip_because("only CUDA has fabric handles");
    read_and_write(STANDIN_FABRIC_CHUNKS);
}

TEST(tensors_of_one_block_share_a_mapping_on_each_gpu)
{
    struct tensor tensor = their_tensor(STANDIN_BLOCK);
    struct device_mapping *first = import_all(&tensor, 0);
    CALL(&them, export_again, &tensor);
    struct device_mapping *second = import_all(&tensor, 0), *elsewhere = import_all(&tensor, 1);
    assert_int_equal(standin_count(STANDIN_IPC_MAPPINGS), 2);
    device_mapping_close(first);
    device_mapping_close(elsewhere);
    assert_readable(second, &tensor, 0);
    device_mapping_close(second);
}

TEST(a_frozen_owner_can_be_mapped_and_a_mapping_outlives_a_dead_one)
{
    struct tensor tensor = their_tensor(STANDIN_BLOCK), other = their_tensor(STANDIN_BLOCK);
    child_freeze(&them);
    struct device_mapping *mapping = import_all(&tensor, 0), *late;
    child_kill(&them);
    assert_readable(mapping, &tensor, 0);
    assert_fails(device_import(&other.offer, 0, &late), TL_ERR_SYSTEM, "IpcOpenMemHandle failed");
    device_mapping_close(mapping);
}

TEST(a_process_uses_its_own_memory_without_a_handle)
{
    for (enum standin_kind kind = STANDIN_BLOCK; kind <= shares_chunks(); kind++) {
        struct tensor tensor = {kind};
        make_tensor(NULL, &tensor);
        for (int round = 0; round < 2 * STANDIN_GPUS; round++) {
            int gpu = round % STANDIN_GPUS;
            struct device_mapping *mapping = import_all(&tensor, gpu);
            if (kind == STANDIN_BLOCK || gpu == 0)
                assert_int_equal(device_mapping_base(mapping), tensor.offer.base);
            assert_readable(mapping, &tensor, gpu);
            device_mapping_close(mapping);
        }
        standin_free(tensor.allocation);
        struct device_mapping *stale;
        assert_fails(device_import(&tensor.offer, 0, &stale), TL_ERR_PROTOCOL, "no such memory");
    }
}

TEST(a_false_offer_is_refused)
{
    struct tensor tensor = their_tensor(STANDIN_BLOCK);
    struct device_offer offers[6];
    for (size_t i = 0; i < COUNT_OF(offers); i++)
        offers[i] = tensor.offer;
    offers[0].size++;
    offers[1].size = 0;
    offers[2].base = UINT64_MAX;
    offers[3].sharing = 7;
    offers[4].runtime ^= 3;
    offers[5].handle[0] ^= 1;
    struct device_mapping *mapping;
    for (size_t i = 0; i < 4; i++)
        assert_status(device_import(&offers[i], 0, &mapping), TL_ERR_PROTOCOL);
    assert_fails(device_import(&offers[4], 0, &mapping), TL_ERR_UNSUPPORTED, "owner does not use");
    assert_status(device_import(&offers[5], 0, &mapping), TL_ERR_SYSTEM);
    assert_fails(device_import(&tensor.offer, 2, &mapping), TL_ERR_INVALID, "no GPU 2");
    standin_inject(STANDIN_NO_PEER_ACCESS, true);
    assert_fails(device_import(&tensor.offer, 1, &mapping), TL_ERR_UNSUPPORTED, "for GPU 1");
}

TEST(a_false_chunk_is_refused_and_the_mapping_can_go_on_or_close)
{
    struct tensor tensor = their_tensor(STANDIN_CHUNKS);
    struct device_mapping *mapping;
    assert_ok(device_import(&tensor.offer, 0, &mapping));
    struct chunk_request first = fetch_chunk(&tensor, tensor.offer.base);
    const struct device_chunk wrong[] = {{tensor.offer.base + CHUNK, CHUNK},
                                         {tensor.offer.base, 0},
                                         {tensor.offer.base, tensor.offer.size + CHUNK}};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_status(device_import_chunk(mapping, &wrong[i], first.fd), TL_ERR_PROTOCOL);
    struct device_chunk inflated = {tensor.offer.base, 2 * CHUNK};
    assert_fails(device_import_chunk(mapping, &inflated, first.fd), TL_ERR_SYSTEM, "MemMap failed");
    assert_fails(device_import_chunk(mapping, &first.chunk, -1), TL_ERR_SYSTEM, "ShareableHandle");
    assert_ok(device_import_chunk(mapping, &first.chunk, first.fd));
    assert_int_equal(device_mapping_wants(mapping), tensor.offer.base + CHUNK);
    fd_close(&first.fd);
    device_mapping_close(mapping);
}

TEST(only_the_start_of_a_chunk_is_exported)
{
    uint64_t block = standin_alloc(0, STANDIN_BLOCK, SIZE, 0);
    uint64_t chunks = standin_alloc(0, STANDIN_CHUNKS, SIZE, CHUNK);
    const uint64_t wrong[] = {0, block, chunks + 1, chunks + SIZE};
    struct device_chunk chunk;
    struct device_offer offer = {.sharing = SHARED_BY_DESCRIPTORS};
    int fd;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_fails(device_export_chunk(&offer, wrong[i], &chunk, &fd), TL_ERR_RANGE,
                     "no shareable");
    standin_free(block);
    standin_free(chunks);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        GPU_CASE(a_slice_of_a_block_is_read_and_written_from_either_gpu),
        GPU_CASE(a_tensor_over_many_chunks_is_read_and_written_from_either_gpu),
        GPU_CASE(fabric_handles_are_plain_bytes_and_the_only_ones_for_another_host),
        GPU_CASE(tensors_of_one_block_share_a_mapping_on_each_gpu),
        GPU_CASE(a_frozen_owner_can_be_mapped_and_a_mapping_outlives_a_dead_one),
        GPU_CASE(a_process_uses_its_own_memory_without_a_handle),
        GPU_CASE(a_false_offer_is_refused),
        GPU_CASE(a_false_chunk_is_refused_and_the_mapping_can_go_on_or_close),
        GPU_CASE(only_the_start_of_a_chunk_is_exported),
    };
    return RUN_GPU_SUITE(tests);
}
