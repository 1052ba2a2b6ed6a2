/* The model that the stand-ins share. Each call that CUDA and HIP have in common is model_NAME().
 */
#pragma once

#include "control.h"
#include "memory/device/driver.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    RESULT_SHUT_DOWN = 4,
    RESULT_INVALID_DEVICE = 101,
    RESULT_INVALID_IMAGE = 200,
    RESULT_INVALID_CONTEXT = 201,
    RESULT_MAP_FAILED = 205,
    RESULT_NOT_FOUND = 500,
    RESULT_ILLEGAL_ADDRESS = 700,
    RESULT_LAUNCH_FAILED = 719,
    RESULT_NOT_PERMITTED = 800,
    RESULT_CAPTURE_UNSUPPORTED = 900,
};

/* Opens a call that needs a current GPU, and that a capture forbids. */
#define ADMIT()                  \
    int refusal = model_admit(); \
    if (refusal)                 \
    return refusal

#define EXPECT(condition, result) \
    if (!(condition))             \
    return model_refuse(result)

/* What is behind device memory. */
struct physical {
    int fd, gpu;
    size_t size;
    int handle_types;
    uint64_t id;
    atomic_int references;
};

/* Twice its size is reserved: the device's addresses, then the back door. */
struct reservation {
    uint64_t address;
    size_t size;
    struct reservation *next;
};

enum span_kind { SPAN_PINNED, SPAN_BLOCK, SPAN_POOLED, SPAN_MANAGED, SPAN_OPENED, SPAN_CHUNK };

struct span {
    uint64_t address;
    size_t size;
    char *back_door;
    enum span_kind kind;
    int gpu;
    unsigned users; /* a bit for each GPU that may use it */
    struct physical *physical;
    bool is_asleep, has_sync_memops;
};

struct segment;

struct work {
    enum {
        WORK_GATHER,
        WORK_BATCH,
        WORK_ADD,
        WORK_STEP,
        WORK_UPLOAD,
        WORK_STORE,
        WORK_RECORD
    } kind;
    const struct segment *segments; /* the library's */
    uint64_t to, value;             /* the value is a count, an amount, a size or a ticket */
    void *payload;                  /* freed with the work */
    struct event *event;
    struct work *next;
};

struct copy {
    uint64_t to, from, size;
};

struct thread_state {
    int contexts[4], depth; /* CUDA's stack, of GPU numbers */
    int hip_gpu, capture_mode, last_error;
};

#pragma GCC visibility push(default)

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define MODEL_DECLARE(name, cuda, version, hip, parameters) int model_##name parameters;
DRIVER_CALLS(MODEL_DECLARE)

/* ---- state.c ---- */

struct pose {
    bool is_cuda, is_hip;
    int major, minor;
};

struct pose model_pose(void);
bool model_is_hip_before(int major, int minor);
bool model_is_started(void);
struct thread_state *model_thread(void);
int model_current_gpu(void); /* or -1 */

int model_check_started(void);
int model_admit(void);
int model_refuse(int result);
__attribute__((noreturn, format(printf, 1, 2))) void model_abort(const char *format, ...);
void *model_allocate(size_t size);

void model_tally(enum standin_counter counter, int64_t change);
bool model_has_fault(enum standin_fault fault);
void model_count_capture(int change);
bool model_is_capturing(void);

/* Every call into the driver passes through this lock for reading. */
extern pthread_rwlock_t model_driver_lock;
/* CUDA's flags of each GPU's context. */
extern atomic_uint model_context_flags[STANDIN_GPUS];

/* ---- spans.c ---- */

/* Guards spans and reservations. Work holds it for reading as it runs. */
extern pthread_rwlock_t model_spans_lock;

struct physical *physical_create(int gpu, size_t size, int handle_types);
struct physical *physical_adopt(int fd, int gpu);
void physical_drop(struct physical *physical);

/* These need the lock. */
struct span *span_at(uint64_t address);
void span_add(struct span span);
void span_remove(struct span *span);
uint64_t reservation_add(size_t size);
struct reservation *reservation_at(uint64_t address);
void reservation_remove(uint64_t address); /* and its spans */
/* Aborts unless `gpu` may use all of the range. Gives the host's way to it. */
char *span_reach(int gpu, uint64_t address, size_t size);

/* These take it. */
bool model_find_span(uint64_t address, struct span *span);
int model_enable_peer(int peer);
uint64_t model_buffer_id(uint64_t address);

/* ---- streams.c and work.c ---- */

int model_post(void *stream, struct work work);
void model_run(int gpu, const struct work *work);
int model_copy_batch(const uint64_t *to, const uint64_t *from, const size_t *sizes, size_t count,
                     void *stream);
int model_make_module(void **module, bool has_gather);

/* ---- experts.c ---- */

/* A kernel's handle, or NULL. */
const void *model_find_step(const char *name);
bool model_is_step(const void *kernel);
int model_launch_step(const void *kernel, unsigned blocks, unsigned threads, void *stream,
                      const void *call);
void model_run_step(const struct work *work);

#pragma GCC visibility pop
