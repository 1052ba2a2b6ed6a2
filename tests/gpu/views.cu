/* A real kernel puts through real views, mapped and proxied, between two agents of one process.
 * The destination is on another GPU where there is one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <towline/device/primitives.h>
#include <towline/towline.h>

#define BLOCKS 8
#define SLICE 100001
#define SIZE (sizeof(tl_u64) + BLOCKS * SLICE) /* a counter, and then the data */
#define WAIT 20000000000ull

#define require(condition)                                                                      \
    ((condition) ? (void)0                                                                      \
                 : (fprintf(stderr, "%s:%d: %s is false; %s\n", __FILE__, __LINE__, #condition, \
                            tl_last_error()),                                                   \
                    exit(1)))

/* The kernel waits for the proxy, whose own kernels must therefore run beside it. */
__global__ void put_slices(tl_device_view *view, const char *source, int *failures)
{
    tl_group group = tl_block_group();
    tl_deadline deadline = tl_deadline_after(WAIT, 0);
    tl_u64 offset = sizeof(tl_u64) + blockIdx.x * SLICE;
    tl_request request = tl_view_put_signal(group, tl_view_at(view, 0, offset), source + offset,
                                            SLICE, tl_view_at(view, 0, 0), 3, deadline);
    if (tl_request_wait(group, request, deadline) != TL_DEVICE_OK)
        atomicAdd(failures, 1);
}

static tl_agent *open_agent(const char *name, const char *transport, int gpu, char **memory,
                            tl_region_id *region)
{
    const tl_option options[] = {{"transports", transport}, {"interfaces", "lo"}};
    tl_agent *agent;
    require(!tl_agent_create(name, options, 2, &agent));
    require(!cudaSetDevice(gpu) && !cudaMalloc(memory, SIZE) && !cudaMemset(*memory, 0, SIZE));
    require(!cudaDeviceSynchronize() && !cudaSetDevice(0));
    require(!tl_register(agent, *memory, SIZE, TL_REGION_ON_GPU(gpu), NULL, region));
    return agent;
}

/* The last GPU that GPU 0 has peer access to, or else GPU 0. */
static int peer_gpu(void)
{
    int gpu, has_access = 0;
    require(!cudaGetDeviceCount(&gpu));
    while (!has_access && --gpu > 0)
        require(!cudaDeviceCanAccessPeer(&has_access, 0, gpu));
    return gpu;
}

static void check(const char *transport, unsigned proxied)
{
    static char sent[SIZE], arrived[SIZE];
    for (size_t i = 0; i < SIZE; i++)
        sent[i] = (char)rand();
    char *source, *destination;
    tl_region_id ours, theirs;
    tl_agent *near = open_agent("near", transport, 0, &source, &ours);
    tl_agent *far = open_agent("far", transport, peer_gpu(), &destination, &theirs);
    void *metadata;
    size_t metadata_size;
    tl_peer *peer;
    require(!tl_metadata_export(far, &metadata, &metadata_size));
    require(!tl_peer_add(near, metadata, metadata_size, &peer));
    const tl_run whole = {0, SIZE, 0, 1};
    tl_layout *layout;
    tl_view *view;
    tl_view_info info;
    require(!tl_layout_create(peer, theirs, &whole, 1, &layout));
    require(!tl_view_create(near, 0, &layout, 1, &view));
    require(!tl_view_describe(view, &info, sizeof info) && info.proxied == proxied);

    int *failures;
    require(!cudaMallocHost(&failures, sizeof *failures));
    *failures = 0;
    require(!cudaMemcpy(source, sent, SIZE, cudaMemcpyHostToDevice) && !cudaDeviceSynchronize());
    put_slices<<<BLOCKS, 128>>>((tl_device_view *)info.handle, source, failures);
    require(!cudaGetLastError() && !cudaStreamSynchronize(0) && !*failures);
    require(!cudaMemcpy(arrived, destination, SIZE, cudaMemcpyDeviceToHost));
    const tl_u64 counter = 3 * BLOCKS;
    memcpy(sent, &counter, sizeof counter);
    require(!memcmp(sent, arrived, SIZE));
    printf("ok: a view over %s, from GPU 0 to GPU %d\n", transport, peer_gpu());

    tl_view_release(view);
    tl_layout_release(layout);
    tl_peer_release(peer);
    tl_agent_release(near);
    tl_agent_release(far);
    free(metadata);
}

int main(void)
{
    check("shm", 0);
    check("tcp", 1);
    return 0;
}
