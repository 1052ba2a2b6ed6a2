/* Streams a megabyte from one block to another through a 64 KiB ring. Between GPUs, each would run
 * one half of the kernel, with the other's end of the pipe mapped. */
#include <cstdio>
#include <cstring>
#include <towline/device/primitives.h>

struct shared {
    tl_pipe_end sender, receiver;
    char ring[64 << 10], sent[1 << 20], received[1 << 20];
    tl_device_status statuses[2];
};

__global__ void stream(shared *s)
{
    tl_part part = tl_partition(tl_block_group(), 2);
    tl_pipe pipe = {&s->sender, &s->receiver, s->ring, sizeof s->ring};
    tl_deadline deadline = tl_deadline_after(5000000000ull, nullptr);
    tl_device_status status =
        part.index == 0
            ? tl_pipe_send(part.group, pipe, s->sent, sizeof s->sent, deadline)
            : tl_pipe_receive(part.group, pipe, s->received, sizeof s->received, deadline);
    if (tl_group_is_leader(part.group))
        s->statuses[part.index] = status;
}

int main()
{
    shared *s;
    cudaError_t error = cudaMallocManaged(&s, sizeof *s);
    if (!error) {
        memset(s, 0, sizeof *s);
        for (size_t i = 0; i < sizeof s->sent; i++)
            s->sent[i] = (char)(i % 251);
        stream<<<2, 256>>>(s);
        error = cudaGetLastError();
    }
    if (error || (error = cudaDeviceSynchronize())) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        return 1;
    }
    bool arrived = memcmp(s->received, s->sent, sizeof s->sent) == 0;
    printf("send: %d, receive: %d, bytes %s\n", s->statuses[0], s->statuses[1],
           arrived ? "match" : "differ");
    return !arrived;
}
