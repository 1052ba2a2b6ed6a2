/* The device primitives' cases, on a GPU. An argument picks the cases whose names contain it.
 *
 *     nvcc -arch=native -lineinfo -Iinclude tests/gpu/primitives.cu -o primitives
 *
 * The first failure ends the program, so at most one launch waits out its deadline.
 */
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#ifdef TL_DEVICE_PORT
#include "emulated_cuda.h"
#endif

[[noreturn]] static void fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(1);
}

#define KERNEL static __global__ __launch_bounds__(1024) void
#define TEST(name) static void name()
#define ROUNDS(plain, sanitized) (plain)
#define require(condition) \
    ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, "%s is false", #condition))
#define assert_same_bytes(actual, expected, size) require(memcmp(actual, expected, size) == 0)
#include "cases/all.h"
#include "cases/nixl.h"

#define CUDA(call)                                                                   \
    do {                                                                             \
        if (cudaError_t error = (call))                                              \
            fail_at(__FILE__, __LINE__, "%s: %s", #call, cudaGetErrorString(error)); \
    } while (0)

static const size_t STATE_LIMIT = 8 << 20;
static void *state_on_gpu;
static std::vector<void *> allocations;
static std::mt19937_64 generator;

static void launch(void (*kernel)(void *), unsigned blocks, unsigned threads, void *state,
                   size_t size)
{
    require(size <= STATE_LIMIT);
    /* Where it can, a block gets more than one dimension, which must change nothing. */
    dim3 shape = threads % 4 ? dim3{threads, 1, 1} : dim3{threads / 4, 2, 2};
    void *arguments[] = {&state_on_gpu};
    CUDA(cudaMemcpy(state_on_gpu, state, size, cudaMemcpyHostToDevice));
    CUDA(cudaLaunchKernel((const void *)kernel, dim3{blocks, 1, 1}, shape, arguments));
    CUDA(cudaMemcpy(state, state_on_gpu, size, cudaMemcpyDeviceToHost));
}

static unsigned warp_size()
{
    return 32;
}

static void *pinned(size_t size)
{
    void *memory;
    CUDA(cudaHostAlloc(&memory, size, cudaHostAllocMapped));
    allocations.push_back(memory);
    return memset(memory, 0, size);
}

static tl_u64 pick_below(tl_u64 limit)
{
    return generator() % limit;
}

#define LISTED(test) {#test, test},

int main(int argc, char **argv)
{
    const struct {
        const char *name;
        void (*run)();
    } cases[] = {EACH_CASE(LISTED) LISTED(nixl_calls_work_at_each_level)};

    CUDA(cudaMalloc(&state_on_gpu, STATE_LIMIT));
    int passed = 0;
    for (const auto &test : cases) {
        if (argc > 1 && !strstr(test.name, argv[1]))
            continue;
        printf("%s\n", test.name);
        fflush(stdout);
        generator.seed(1);
        test.run();
        for (; !allocations.empty(); allocations.pop_back())
            CUDA(cudaFreeHost(allocations.back()));
        passed++;
    }
    CUDA(cudaFree(state_on_gpu));
    printf("%d cases passed\n", passed);
    return passed == 0;
}
