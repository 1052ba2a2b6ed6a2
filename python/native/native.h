/* The extension behind the towline package, on CPython's stable ABI. Calls on the data path are
 * implemented here whole; the rest are thin, and the package wraps them.
 *
 * A call that takes the agent's lock, or may block, runs without the GIL. Of the library's threads
 * only the log's ever takes it. Every handle holds its Python agent, because the agent holds the
 * objects that own the registered memory.
 *
 * It is also built for interpreters without a GIL, so a handle's pointer changes only inside a
 * critical section, or before another thread can have the handle.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>
#include <towline/directory.h>
#include <towline/ep.h>
#include <towline/towline.h>
#include <towline/weights.h>

/* From 3.13 the headers no longer pick the calls whose `#` formats take a Py_ssize_t, though 3.11
 * and 3.12, which the same binary serves, still have two of each. */
#if PY_VERSION_HEX >= 0x030d0000 && defined(Py_LIMITED_API)
extern __typeof__(PyArg_Parse) PyArg_Parse __asm__("_PyArg_Parse_SizeT");
extern __typeof__(PyArg_ParseTuple) PyArg_ParseTuple __asm__("_PyArg_ParseTuple_SizeT");
extern __typeof__(Py_BuildValue) Py_BuildValue __asm__("_Py_BuildValue_SizeT");
#endif

#ifndef Py_BEGIN_CRITICAL_SECTION /* the stable ABI has the GIL instead */
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

/* The headers of 3.12 and 3.13 forget that 3.11, which loads the same file, counts None's uses. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* The layout of every type here that wraps one of the library's handles. */
struct handle {
    PyObject_HEAD
    PyObject *agent; /* NULL in an agent itself */
    union {
        void *any;
        tl_agent *as_agent;
        tl_peer *as_peer;
        tl_layout *as_layout;
        tl_transfer *as_transfer;
        tl_lease *as_lease;
        tl_queue *as_queue;
        tl_view *as_view;
        tl_directory *as_directory;
        tl_ep *as_group;
        tl_model *as_model;
        tl_pull *as_pull;
    };
};

struct agent {
    struct handle handle;
    PyObject *kept; /* a dict: by region id, what keeps its memory alive */
    /* Weak references, to the agent and by region id to registered objects, and their callback. */
    PyObject *own_reference, *references, *on_death;
    /* Notifications that an exception kept from their caller: first the list, which may be NULL. */
    PyObject *returned;
    struct taken *unconverted;
    atomic_int has_descriptor; /* exchanging a byte would need libatomic on RISC-V */
    atomic_bool has_leftovers;
    atomic_bool has_files;  /* a file store has been opened, whose disk may hang */
    atomic_bool is_closing; /* a close has begun, and no caller has seen it end */
};

#define HANDLE(object) ((struct handle *)(object))
#define AGENT(object) ((struct agent *)(object))
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define FAST_WITH_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

/* Defines STEM_spec and STEM_type, for objects that are a `layout`. The slots follow. */
#define DEFINE_TYPE(stem, name, layout, flags, ...)                                   \
    PyTypeObject *stem##_type;                                                        \
    PyType_Spec stem##_spec = {name, sizeof(layout), 0, Py_TPFLAGS_DEFAULT | (flags), \
                               (PyType_Slot[]){__VA_ARGS__, {0}}}
/* For a `layout` that begins with a handle. The type has the `dealloc` and `methods` of its file.
 */
#define DEFINE_HANDLE_TYPE(stem, name, layout, flags, ...)                                  \
    DEFINE_TYPE(stem, name, layout, Py_TPFLAGS_HAVE_GC | (flags), {Py_tp_dealloc, dealloc}, \
                {Py_tp_traverse, handle_traverse}, {Py_tp_methods, methods}, ##__VA_ARGS__)
#define NO_CONSTRUCTOR Py_TPFLAGS_DISALLOW_INSTANTIATION

/* The signatures of METH_NOARGS, METH_O and METH_VARARGS, and of FAST_WITH_KEYWORDS. */
typedef PyObject *plain_method(PyObject *self, PyObject *argument);
typedef PyObject *fast_method(PyObject *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords);

#define RUN_WITHOUT_GIL(call)                              \
    do {                                                   \
        PyThreadState *thread_state = PyEval_SaveThread(); \
        (void)(call);                                      \
        PyEval_RestoreThread(thread_state);                \
    } while (0)

/* The value of `call`, which runs without the GIL. */
#define WITHOUT_GIL(call)                      \
    __extension__({                            \
        __typeof__(call) call_result;          \
        RUN_WITHOUT_GIL(call_result = (call)); \
        call_result;                           \
    })

/* For a call that takes no lock, and works through `blocks` blocks. Releasing the GIL would cost
 * more than a few of them do, and far more if another thread wants it. */
#define WITHOUT_GIL_IF_LONG(blocks, call) ((blocks) > 256 ? WITHOUT_GIL(call) : (call))

extern PyTypeObject *agent_type, *peer_type, *blocks_type, *transfer_type, *lease_type, *queue_type,
    *pin_type, *shared_type, *view_type, *directory_type, *group_type, *pooled_type, *awaiting_type,
    *notification_type, *nixl_agent_type, *nixl_list_type, *nixl_request_type, *model_type,
    *update_type, *pull_type;
extern PyType_Spec agent_spec, peer_spec, blocks_spec, transfer_spec, lease_spec, queue_spec,
    pin_spec, shared_spec, view_spec, directory_spec, group_spec, pooled_spec, awaiting_spec,
    nixl_agent_spec, nixl_list_spec, nixl_request_spec, model_spec, update_spec, pull_spec;

/* ---- support.c ---- */

/* Raises the exception for the status, with the library's message, and gives NULL. An exception
 * that a signal's handler has raised already stays instead. */
PyObject *raise_status(tl_status status);
PyObject *raise_as(tl_status status, const char *format, ...);
/* Each of these raises for any status but TL_OK. The last then releases `object`. */
bool succeeded(tl_status status);
PyObject *none_or_raise(tl_status status);
PyObject *object_or_raise(PyObject *object, tl_status status);

/* Calls a function of one of the package's modules. `format` builds the tuple of its arguments. */
PyObject *call_python(const char *module, const char *function, const char *format, ...);

/* Names come from peers, so they may not be UTF-8. NULL becomes None. */
PyObject *text_from(const char *text);

/* A handle with no pointer yet. If this fails, the caller must release the library's handle. */
PyObject *handle_new(PyTypeObject *type, PyObject *agent);
int handle_traverse(PyObject *self, visitproc visit, void *arg);
/* Ends a deallocator that has released the pointer. */
void handle_free(PyObject *self);
/* Defines a `dealloc` for a `release` that needs the GIL dropped. Meanwhile another thread's
 * collector must not find the dead object. */
#define DEFINE_DEALLOC(release)                      \
    static void dealloc(PyObject *self)              \
    {                                                \
        PyObject_GC_UnTrack(self);                   \
        RUN_WITHOUT_GIL(release(HANDLE(self)->any)); \
        handle_free(self);                           \
    }
/* An __enter__ that gives the handle. */
PyObject *handle_enter(PyObject *self, PyObject *unused);

/* Sorts a fast call's arguments into `values`, by the NULL-terminated `names`. */
bool parse_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                     const char *const *names, Py_ssize_t required, PyObject **values);

/* Seconds; None, or NULL, is forever. */
bool parse_timeout(PyObject *seconds, int64_t *timeout);

/* Calls `attempt` without the GIL, in slices, so that signals are handled in between. False with an
 * exception if a handler raised one, which happens only after an attempt that gave TL_PENDING. */
bool wait_interruptibly(tl_status (*attempt)(void *argument, int64_t timeout), void *argument,
                        int64_t timeout, tl_status *status);

/* A handle's wait(timeout=None). The two texts go into the error for a timeout. */
bool wait_for_handle(PyObject *self, tl_status (*attempt)(void *self, int64_t timeout),
                     const char *condition, const char *remedy, PyObject *const *args,
                     Py_ssize_t count, PyObject *keywords);

/* The library's `is_interrupted`, on a thread that has released the GIL: runs signal handlers. */
int handler_raised(void *unused);
/* A converter for PyArg_ParseTuple, from seconds to a tl_patience that has handler_raised(). */
int parse_patience(PyObject *seconds, void *result);

/* One of the library's calls that fill up to `capacity` entries, and count how many there are. */
typedef tl_status list_function(void *handle, void *entries, size_t capacity, size_t *count);
/* All of such a call's entries, each converted. */
PyObject *list_entries(PyObject *self, list_function *list, size_t entry_size,
                       PyObject *(*convert)(const void *entry));
/* Defines a method that gives those entries, from a library call that also takes their size. */
#define DEFINE_LISTING(name, list, type, convert)                                             \
    static tl_status name##_fill(void *handle, void *entries, size_t capacity, size_t *count) \
    {                                                                                         \
        return list(handle, entries, sizeof(type), capacity, count);                          \
    }                                                                                         \
    PyObject *name(PyObject *self, PyObject *Py_UNUSED(unused))                               \
    {                                                                                         \
        return list_entries(self, name##_fill, sizeof(type), convert);                        \
    }

/* For a call that reads the environment and then takes the agent's lock. It keeps the GIL, which
 * holds os.environ still, so the wait for the lock's holder is done here first, without. */
void wait_until_unlocked(PyObject *agent);

/* Borrows the bytes of a str or a bytes-like object. Release the view afterwards. */
bool message_from(PyObject *object, Py_buffer *view);

struct region_ids {
    const tl_region_id *ids; /* NULL for all regions */
    size_t count;
};

/* A converter for PyArg_ParseTuple, from None or bytes of uint64 values, which it borrows. */
int parse_region_ids(PyObject *object, void *result);

#define MAX_OPTIONS 32

struct option_list {
    tl_option at[MAX_OPTIONS];
    size_t count;
};

/* A converter for PyArg_ParseTuple, from ((name, value), ...) to an option_list that borrows the
 * texts. */
int parse_options(PyObject *pairs, void *result);

/* ---- limits.c ---- */

/* For the error "`holder` holds at most `most` `things`". */
struct limit {
    uint64_t most;
    const char *holder, *things;
    uint64_t each; /* how many of the things one item stands for; 0 means 1 */
};

extern const struct limit block_limit;

/* False with a LimitError if that many items are past the limit. */
bool limit_check(const struct limit *limit, uint64_t items);
/* Whether the object's type has __len__. */
bool has_length(PyObject *object);
/* A new list of an iterable's items, which takes no more of them than the limit allows. */
PyObject *list_within(PyObject *iterable, const struct limit *limit);

/* ---- integers.c ---- */

/* A one-dimensional run of integers, borrowed from an array where possible. */
struct integers {
    const char *first;
    Py_ssize_t count, step;
    tl_index_type type;
    Py_buffer view;
    PyObject *capsule;
    void *copy;
    uint64_t single;
};

bool is_one_integer(PyObject *object);
/* Reads contiguous indices. Release them afterwards, even if this fails. */
bool indices_read(PyObject *object, struct integers *indices);
/* Reads `count` zeroed columns of 64-bit values, in which a single integer repeats. `rows` is their
 * length if that is known, or -1. Gives the length, or -1 with an exception. Release them either
 * way. */
Py_ssize_t columns_read(PyObject *const *objects, size_t count, const struct limit *limit,
                        struct integers *columns, Py_ssize_t rows);
/* Like columns_read(), for runs of blocks: the last column has the number of blocks in each. */
Py_ssize_t runs_read(PyObject *const *objects, size_t count, struct integers *columns);
void columns_release(struct integers *columns, size_t count);
/* A negative value is sign-extended. */
uint64_t integers_at(const struct integers *integers, Py_ssize_t position);
void integers_release(struct integers *integers);

/* ---- agent.c ---- */

/* Whether ending a transfer or a registration may have to wait for a disk that hangs. */
bool agent_may_hang(PyObject *agent);
/* Has the agent closed before any finaliser of a cycle that it is in. */
bool agent_watch_finalisers(PyObject *agent);
void agent_dealloc(PyObject *agent);

/* ---- registration.c and inbox.c: methods of an agent ---- */

plain_method registration_add, registration_add_many, registration_remove;
/* Deregisters whatever registration_add() or _add_many() has put into the list `made`. */
PyObject *registration_undo(PyObject *agent, PyObject *made);

/* Appends notifications to the caller's list, which it gives to inbox_put_back() on any exception.
 */
PyObject *inbox_take_into(PyObject *agent, PyObject *const *args, Py_ssize_t count);
plain_method inbox_put_back, inbox_descriptor;
void inbox_free(PyObject *agent);

/* ---- awaiting.c: methods of a transfer ---- */

PyObject *awaiting_begin(PyObject *transfer);
plain_method awaiting_send, awaiting_throw;

/* ---- dlpack.c ---- */

/* DLTensor. */
struct tensor {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t type_code, bits; /* the code 0 is signed, and 1 unsigned */
    uint16_t lanes;
    int64_t *shape, *strides; /* in items; no strides means row-major */
    uint64_t byte_offset;
};
#define ITEM_SIZE(tensor) ((tensor).bits * (tensor).lanes / 8)

#define DLPACK_CPU 1
#define DLPACK_CUDA 2
#define DLPACK_CUDA_HOST 3
#define DLPACK_ROCM 10
#define DLPACK_ROCM_HOST 11
#define DLPACK_CUDA_MANAGED 13

/* Returns the capsule, which keeps the tensor alive for as long as it lives. */
PyObject *dlpack_export(PyObject *object, struct tensor *tensor, bool *read_only);

/* ---- discovery.c, directory.c, metrics.c and store.c: methods of an agent ---- */

plain_method discovery_listen, discovery_fetch, discovery_announce, discovery_withdraw,
    directory_open;
plain_method metrics_list_traffic, metrics_list_fallbacks, metrics_as_text, metrics_serve,
    metrics_served_port;
plain_method store_open;
/* Methods of an owner that is a store. */
plain_method store_remove, store_register, store_deregister, store_query;

/* ---- posting.c: methods of an agent, and of a transfer ---- */

fast_method posting_read, posting_write, posting_copy, posting_prepare;

/* An argument is NULL if it was not given; a `message` of None removes the notification. */
bool posting_repost(tl_transfer *transfer, PyObject *message, PyObject *after);

/* ---- lease.c: a method of an agent, and two of an owner ---- */

fast_method lease_create;
plain_method ticket_describe, ticket_redeem;

/* ---- The module's functions ---- */

plain_method blocks_concat, transfer_wait_any, reshard_read_ids, buffer_locate, buffer_pin_covering,
    log_forward, dlpack_locate, dlpack_describe, ep_buffer_size, gpu_describe, weights_dtypes;
plain_method nixl_serialize, nixl_deserialize, nixl_plugin_names, nixl_describe_plugin,
    nixl_agent_options, nixl_open_etcd;

/* ---- others ---- */

PyObject *region_tuple(const void *region_info);

PyObject *peer_wrap(PyObject *agent, tl_peer *peer);
plain_method peer_wrap_self, peer_list_regions;
PyObject *blocks_wrap(PyObject *agent, tl_status status, tl_layout *layout);
/* A new reference to Blocks, from Blocks, a Region or a Tensor. */
PyObject *blocks_from(PyObject *object);
/* The layouts of a list of Blocks, with NULL for each None, to PyMem_Free(); or an exception. */
tl_layout **blocks_layouts(PyObject *list);
PyObject *reshard_blocks(PyObject *blocks, PyObject *args);
PyObject *transfer_wrap(PyObject *agent, tl_transfer *transfer);
tl_status transfer_poll(PyObject *transfer);
PyObject *transfer_cancel(PyObject *transfer, PyObject *unused);
/* Cancels the transfer while an exception is being raised, and gives NULL. */
PyObject *transfer_abort(PyObject *transfer);
