/* What the stand-in poses as, what each thread has current, and the counters and faults. */
#include "model.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_once_t pose_read = PTHREAD_ONCE_INIT;
static struct pose pose;
static atomic_int starter; /* the process; a forked child is refused */
static atomic_int captures;
static _Atomic int64_t counters[STANDIN_COUNTERS];
static atomic_bool faults[STANDIN_FAULTS];
static _Thread_local struct thread_state thread;

pthread_rwlock_t model_driver_lock = PTHREAD_RWLOCK_INITIALIZER;
atomic_uint model_context_flags[STANDIN_GPUS];

static void read_pose(void)
{
    const char *text = getenv("GPU_STANDIN") ?: "cuda-13.0";
    pose.is_cuda = strncmp(text, "cuda-", 5) == 0;
    pose.is_hip = strncmp(text, "hip-", 4) == 0;
    if (pose.is_cuda || pose.is_hip) {
        char *dot;
        pose.major = (int)strtol(text + (pose.is_cuda ? 5 : 4), &dot, 10);
        pose.minor = *dot ? (int)strtol(dot + 1, NULL, 10) : 0;
    } else if (strcmp(text, "none") != 0) {
        model_abort("GPU_STANDIN is '%s'; see control.h", text);
    }
}

struct pose model_pose(void)
{
    pthread_once(&pose_read, read_pose);
    return pose;
}

bool model_is_hip_before(int major, int minor)
{
    return model_pose().is_hip && pose.major * 100 + pose.minor < major * 100 + minor;
}

bool model_is_started(void)
{
    return starter != 0;
}

struct thread_state *model_thread(void)
{
    return &thread;
}

int model_current_gpu(void)
{
    if (model_pose().is_hip)
        return thread.hip_gpu;
    return thread.depth ? thread.contexts[thread.depth - 1] : -1;
}

int model_refuse(int result)
{
    if (model_pose().is_hip)
        thread.last_error = result;
    return result;
}

int model_check_started(void)
{
    EXPECT(starter == getpid(), RESULT_NOT_INITIALIZED);
    EXPECT(!faults[STANDIN_SHUT_DOWN], RESULT_SHUT_DOWN);
    pthread_rwlock_rdlock(&model_driver_lock);
    pthread_rwlock_unlock(&model_driver_lock);
    return 0;
}

int model_admit(void)
{
    int refusal = model_check_started();
    if (refusal)
        return refusal;
    EXPECT(model_current_gpu() >= 0, RESULT_INVALID_CONTEXT);
    EXPECT(!captures || thread.capture_mode == CAPTURE_RELAXED, RESULT_CAPTURE_UNSUPPORTED);
    return 0;
}

void model_abort(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("GPU stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *model_allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        model_abort("out of memory");
    return memory;
}

void model_tally(enum standin_counter counter, int64_t change)
{
    if (counter == STANDIN_LAST_GRID)
        counters[counter] = change;
    else
        counters[counter] += change;
}

bool model_has_fault(enum standin_fault fault)
{
    return faults[fault];
}

void model_count_capture(int change)
{
    captures += change;
}

bool model_is_capturing(void)
{
    return captures;
}

int model_init(unsigned flags)
{
    EXPECT(!flags, RESULT_INVALID_VALUE);
    int nobody = 0;
    atomic_compare_exchange_strong(&starter, &nobody, getpid());
    return model_check_started();
}

int model_name_error(int result, const char **name)
{
    *name = result == RESULT_OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "STANDIN_ERROR";
    return 0;
}

int model_count_gpus(int *count)
{
    *count = STANDIN_GPUS;
    return model_check_started();
}

int model_get_device(int *device, int gpu)
{
    EXPECT(gpu >= 0 && gpu < STANDIN_GPUS, RESULT_INVALID_DEVICE);
    *device = gpu;
    return model_check_started();
}

int model_get_attribute(int *value, int attribute, int device)
{
    EXPECT(device >= 0 && device < STANDIN_GPUS, RESULT_INVALID_DEVICE);
    bool asks_for_fabric = model_pose().is_cuda && attribute == 128;
    EXPECT(asks_for_fabric || attribute == (model_pose().is_hip ? 63 : 16), RESULT_INVALID_VALUE);
    *value = asks_for_fabric ? 1 : STANDIN_MULTIPROCESSORS;
    return model_check_started();
}

int model_get_bus_id(char *id, int capacity, int device)
{
    EXPECT(device >= 0 && device < STANDIN_GPUS, RESULT_INVALID_DEVICE);
    snprintf(id, (size_t)capacity, "0000:%XB:00.0", 3 + device);
    return model_check_started();
}

int model_exchange_capture_mode(int *mode)
{
    int refusal = model_check_started(), before = thread.capture_mode;
    if (refusal)
        return refusal;
    thread.capture_mode = *mode;
    *mode = before;
    return 0;
}

void standin_start(void)
{
    if (!dlopen(model_pose().is_hip ? "libamdhip64.so" : "libcuda.so.1", RTLD_NOW))
        model_abort("%s; is its folder on LD_LIBRARY_PATH?", dlerror());
    model_init(0);
}

int64_t standin_count(enum standin_counter counter)
{
    return counters[counter];
}

void standin_inject(enum standin_fault fault, bool is_injected)
{
    faults[fault] = is_injected;
}

bool standin_thread_is_clean(void)
{
    return !thread.depth && !thread.hip_gpu && !thread.capture_mode && !thread.last_error;
}
