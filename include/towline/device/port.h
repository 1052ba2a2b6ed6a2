/* All that the device primitives need from a compiler and a GPU. No other header has a line that is
 * specific to CUDA or HIP, and none needs a system header, so NVRTC and hiprtc compile them too.
 *
 * For any other target, such as an emulation in C11, define TL_DEVICE_PORT as the quoted name of a
 * header that supplies what the HIP branch below does.
 */
#ifndef TOWLINE_DEVICE_PORT_H
#define TOWLINE_DEVICE_PORT_H

typedef unsigned long long tl_u64;
typedef unsigned int tl_u32;

/* A block has at most 1,024 threads, and a warp at least 32. */
#define TL_MAX_WARPS 32

/* A block's shared memory, for groups larger than a warp. Other kernels do not pay for it. */
typedef struct tl_scratch {
    tl_u64 values[TL_MAX_WARPS];
    tl_u64 arrivals[TL_MAX_WARPS / 2];
} tl_scratch;

#if defined(TL_DEVICE_PORT)
#include TL_DEVICE_PORT
#elif !defined(__CUDACC__) && !defined(__HIP__)
#error "Towline's device primitives need a CUDA or HIP compiler"
#else

#if defined(__HIP__) && !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif

/* Always inlined: a group's scope is then a constant, and the other scopes' code falls away. */
#define TL_DEVICE static __device__ __forceinline__
#define TL_KERNEL extern "C" __global__
#define TL_UNROLL _Pragma("unroll")
#define TL_NO_UNROLL _Pragma("unroll 1")

/* Blocks and grids of any shape are numbered as the hardware forms warps: x varies fastest. */

TL_DEVICE tl_u32 tl_thread_index(void)
{
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

TL_DEVICE tl_u32 tl_block_size(void)
{
    return blockDim.x * blockDim.y * blockDim.z;
}

TL_DEVICE tl_u32 tl_block_index(void)
{
    return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}

TL_DEVICE tl_u32 tl_block_count(void)
{
    return gridDim.x * gridDim.y * gridDim.z;
}

TL_DEVICE void tl_block_sync(void)
{
    __syncthreads();
}

TL_DEVICE tl_scratch *tl_block_scratch(void)
{
    __shared__ tl_scratch scratch;
    return &scratch;
}

#if defined(__HIP__)

/* 16 bytes that move in one instruction, with members x, y, z and w. */
typedef tl_u32 tl_word __attribute__((ext_vector_type(4)));

/* Waits here for conditional loads. Otherwise the compiler waits before each conditional store, and
 * so also for the store before it. */
TL_DEVICE void tl_await_words(tl_word *words, tl_u32 count)
{
    TL_UNROLL
    for (tl_u32 i = 0; i < count; i++)
        asm volatile("" : "+v"(words[i]));
}

TL_DEVICE tl_u32 tl_warp_size(void)
{
    return warpSize;
}

/* In these four, the warp has `lanes` threads. A wave runs in step, so only the compiler has to be
 * held back. */

TL_DEVICE void tl_warp_sync(tl_u32 lanes)
{
    (void)lanes;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

TL_DEVICE tl_u64 tl_warp_first(tl_u32 lanes, tl_u64 value)
{
    (void)lanes;
    return __shfl(value, 0);
}

TL_DEVICE bool tl_warp_all(tl_u32 lanes, bool holds)
{
    (void)lanes;
    return __all(holds);
}

/* The value of the lane whose number differs from this one's in the bits of `mask`. */
TL_DEVICE tl_u32 tl_warp_swap(tl_u32 lanes, tl_u32 value, tl_u32 mask)
{
    (void)lanes;
    return __shfl_xor(value, mask);
}

/* These are atomic at system scope: for the host, and for other GPUs. */

TL_DEVICE tl_u64 tl_load_relaxed(const tl_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

TL_DEVICE tl_u64 tl_load_acquire(const tl_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

TL_DEVICE void tl_store_release(tl_u64 *word, tl_u64 value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

TL_DEVICE void tl_add_release(tl_u64 *word, tl_u64 value)
{
    __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
}

/* Acquires and releases, among the threads of this GPU only. */
TL_DEVICE tl_u64 tl_fetch_add_on_gpu(tl_u64 *word, tl_u64 value)
{
    return __hip_atomic_fetch_add(word, value, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}

/* Goes before a barrier after which another thread releases this one's stores. A wave's release
 * waits for the completion of its own stores only. */
TL_DEVICE void tl_drain_stores(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
}

/* The clock runs at 25 MHz up to the MI200, and at 100 MHz since. A build can state another rate,
 * from hipDeviceAttributeWallClockRate. */
#ifndef TL_NANOSECONDS_PER_TICK
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
#define TL_NANOSECONDS_PER_TICK 40
#else
#define TL_NANOSECONDS_PER_TICK 10
#endif
#endif

TL_DEVICE tl_u64 tl_nanoseconds(void)
{
    return (tl_u64)wall_clock64() * TL_NANOSECONDS_PER_TICK;
}

/* Leaves the issue slots to other warps for a moment. */
TL_DEVICE void tl_pause(void)
{
    __builtin_amdgcn_s_sleep(1);
}

/* For barriers in the block's scratch. */

TL_DEVICE tl_u64 tl_fetch_add_in_block(tl_u64 *word, tl_u64 value)
{
    return __hip_atomic_fetch_add(word, value, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_WORKGROUP);
}

TL_DEVICE tl_u64 tl_load_in_block(tl_u64 *word)
{
    return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP);
}

#else

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "Towline's device primitives need the memory model of sm_70 or later: set -arch"
#endif

typedef uint4 tl_word;

TL_DEVICE void tl_await_words(tl_word *, tl_u32)
{
}

TL_DEVICE tl_u32 tl_warp_size(void)
{
    return 32;
}

TL_DEVICE tl_u32 tl_lane_mask(tl_u32 lanes)
{
    return 0xffffffffu >> (32 - lanes);
}

TL_DEVICE void tl_warp_sync(tl_u32 lanes)
{
    __syncwarp(tl_lane_mask(lanes));
}

TL_DEVICE tl_u64 tl_warp_first(tl_u32 lanes, tl_u64 value)
{
    return __shfl_sync(tl_lane_mask(lanes), value, 0);
}

TL_DEVICE bool tl_warp_all(tl_u32 lanes, bool holds)
{
    return __all_sync(tl_lane_mask(lanes), holds);
}

TL_DEVICE tl_u32 tl_warp_swap(tl_u32 lanes, tl_u32 value, tl_u32 mask)
{
    return __shfl_xor_sync(tl_lane_mask(lanes), value, mask);
}

#define TL_HAS_NAMED_BARRIERS

/* Unlike bar.sync, this form lets a warp arrive diverged. A partial warp counts as a whole one. */
TL_DEVICE void tl_named_barrier_sync(tl_u32 barrier, tl_u32 warps)
{
    asm volatile("barrier.sync %0, %1;" : : "r"(barrier), "r"(warps * 32) : "memory");
}

TL_DEVICE tl_u64 tl_load_relaxed(const tl_u64 *word)
{
    tl_u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

TL_DEVICE tl_u64 tl_load_acquire(const tl_u64 *word)
{
    tl_u64 value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

TL_DEVICE void tl_store_release(tl_u64 *word, tl_u64 value)
{
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

TL_DEVICE void tl_add_release(tl_u64 *word, tl_u64 value)
{
    asm volatile("red.release.sys.add.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

TL_DEVICE tl_u64 tl_fetch_add_on_gpu(tl_u64 *word, tl_u64 value)
{
    tl_u64 before;
    asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(word), "l"(value)
                 : "memory");
    return before;
}

/* In PTX, a release covers every store that a barrier has ordered before it. */
TL_DEVICE void tl_drain_stores(void)
{
}

TL_DEVICE tl_u64 tl_nanoseconds(void)
{
    tl_u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

TL_DEVICE void tl_pause(void)
{
    __nanosleep(20);
}

#endif
#endif

TL_DEVICE void tl_compiler_barrier(void)
{
    asm volatile("" : : : "memory");
}

TL_DEVICE tl_u64 tl_min(tl_u64 a, tl_u64 b)
{
    return a < b ? a : b;
}

#endif
