/* Models and pulls, for towline.weights.
 *
 * Each holds what keeps its tensors' memory alive until it is closed, and hides that from the
 * collector, which could otherwise free the memory first. A model has no hold on its agent, which
 * keeps it as it keeps registered memory.
 */
#include "background.h"

struct weights {
    struct handle handle;
    PyObject *keep;
};

#define KEEP(object) (((struct weights *)(object))->keep)

/* ---- Lists of tensors ---- */

struct tensor_list {
    tl_tensor *at;
    size_t count;
};

enum {
    NAME,
    ADDRESS,
    FLAGS,
    DTYPE,
    SHAPE,
    STRIDES,
    STRIDES_ARE_IN_BYTES,
    FULL_SHAPE,
    OFFSET,
    FIELDS
};

/* Reads a tuple of `rank` integers, and multiplies them by `unit`. Gives NULL for anything else,
 * and for a negative one unless `is_signed`. */
static const uint64_t *read_numbers(PyObject *tuple, size_t rank, uint64_t unit, bool is_signed,
                                    uint64_t **next)
{
    if (tuple == Py_None || (size_t)PyTuple_Size(tuple) != rank)
        return NULL;
    for (size_t axis = 0; axis < rank; axis++) {
        int overflows;
        long long number =
            PyLong_AsLongLongAndOverflow(PyTuple_GetItem(tuple, (Py_ssize_t)axis), &overflows);
        if (number < 0 && !is_signed)
            return NULL;
        (*next)[axis] = (uint64_t)number * unit;
    }
    return (*next += rank) - rank;
}

static bool read_tensor(PyObject *record, tl_tensor *tensor, uint64_t **next)
{
    PyObject *fields[FIELDS];
    for (Py_ssize_t i = 0; i < FIELDS; i++) {
        if (!(fields[i] = PyTuple_GetItem(record, i)))
            return false;
    }
    Py_ssize_t length;
    if (!PyUnicode_Check(fields[NAME]))
        return PyErr_Format(PyExc_TypeError, "a tensor's name is a str, unlike %R", fields[NAME]);
    tensor->name = PyUnicode_AsUTF8AndSize(fields[NAME], &length);
    if (!tensor->name || strlen(tensor->name) != (size_t)length) {
        PyErr_Clear();
        return raise_as(TL_ERR_INVALID, "the name %R has a zero byte or a surrogate", fields[NAME]);
    }
    tensor->data = PyLong_AsVoidPtr(fields[ADDRESS]);
    tensor->flags = (uint32_t)PyLong_AsLong(fields[FLAGS]);
    tensor->dtype = (tl_dtype)PyLong_AsLong(fields[DTYPE]);
    size_t rank = tensor->rank = (size_t)PyTuple_Size(fields[SHAPE]);
    uint64_t unit = fields[STRIDES_ARE_IN_BYTES] == Py_True ? 1 : tl_dtype_size(tensor->dtype);
    tensor->shape = read_numbers(fields[SHAPE], rank, 1, false, next);
    tensor->strides = (const int64_t *)read_numbers(fields[STRIDES], rank, unit, true, next);
    tensor->full_shape = read_numbers(fields[FULL_SHAPE], rank, 1, false, next);
    tensor->offset = read_numbers(fields[OFFSET], rank, 1, false, next);
    if (fields[OFFSET] != Py_None && !(tensor->full_shape && tensor->offset) && !PyErr_Occurred())
        return raise_as(TL_ERR_INVALID, "for %R, a shard of shape %R cannot start at %R of %R",
                        fields[NAME], fields[SHAPE], fields[OFFSET], fields[FULL_SHAPE]);
    return !PyErr_Occurred();
}

/* Borrows the names from a list of records. Free the result either way. */
static bool read_tensors(PyObject *records, struct tensor_list *list)
{
    size_t dimensions = 0;
    *list = (struct tensor_list){.count = (size_t)PyList_Size(records)};
    for (size_t i = 0; i < list->count; i++) {
        PyObject *shape = PyTuple_GetItem(PyList_GetItem(records, (Py_ssize_t)i), SHAPE);
        if (!shape || PyTuple_Size(shape) < 0)
            return false;
        dimensions += (size_t)PyTuple_Size(shape);
    }
    list->at = PyMem_Malloc(list->count * sizeof *list->at + 4 * dimensions * sizeof(uint64_t));
    if (!list->at)
        return PyErr_NoMemory();
    uint64_t *next = (uint64_t *)(list->at + list->count);
    for (size_t i = 0; i < list->count; i++) {
        if (!read_tensor(PyList_GetItem(records, (Py_ssize_t)i), &list->at[i], &next))
            return false;
    }
    return true;
}

PyObject *weights_dtypes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *dtypes = PyDict_New();
    for (tl_dtype dtype = 1; dtypes && tl_dtype_name(dtype); dtype++) {
        PyObject *entry = PyLong_FromLong(dtype);
        if (!entry || PyDict_SetItemString(dtypes, tl_dtype_name(dtype), entry))
            Py_CLEAR(dtypes);
        Py_XDECREF(entry);
    }
    return dtypes;
}

/* ---- What both have ---- */

static PyObject *weights_new(PyTypeObject *type, PyObject *agent, PyObject *keep)
{
    PyObject *self = handle_new(type, agent);
    if (self)
        KEEP(self) = Py_NewRef(keep);
    return self;
}

/* Memory that a frozen peer has mapped is kept for good. */
static void let_go(PyObject *self, tl_status closed_as)
{
    PyObject *keep;
    Py_BEGIN_CRITICAL_SECTION(self);
    keep = KEEP(self);
    KEEP(self) = NULL;
    Py_END_CRITICAL_SECTION();
    if (closed_as != TL_ERR_BUSY)
        Py_XDECREF(keep);
}

static tl_status close_model(void *model, tl_region_id Py_UNUSED(none))
{
    return tl_model_close(model);
}

static tl_status close_pull(void *pull, tl_region_id Py_UNUSED(none))
{
    return tl_pull_close(pull);
}

static bool may_hang(PyObject *self)
{
    return HANDLE(self)->agent && agent_may_hang(HANDLE(self)->agent);
}

static PyObject *close_handle(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_status status = background_run_on(
        self, Py_TYPE(self) == model_type ? close_model : close_pull, 0, !may_hang(self));
    if (status == TL_PENDING)
        return NULL;
    let_go(self, status);
    Py_RETURN_NONE;
}

static void dealloc(PyObject *self)
{
    void *handle = HANDLE(self)->any;
    bool is_model = Py_TYPE(self) == model_type;
    PyObject_GC_UnTrack(self);
    let_go(self, WITHOUT_GIL((is_model ? close_model : close_pull)(handle, 0)));
    RUN_WITHOUT_GIL(is_model ? tl_model_release(handle) : tl_pull_release(handle));
    handle_free(self);
}

#define DEFINE_WEIGHTS_TYPE(stem, name)                                                  \
    DEFINE_TYPE(stem, name, struct weights, Py_TPFLAGS_HAVE_GC, {Py_tp_new, stem##_new}, \
                {Py_tp_dealloc, dealloc}, {Py_tp_traverse, handle_traverse},             \
                {Py_tp_methods, stem##_methods})

/* ---- Models ---- */

static PyObject *model_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent, *records, *keep;
    const char *name;
    long long version;
    struct tensor_list tensors;
    if (!PyArg_ParseTuple(args, "O!sO!OL", agent_type, &agent, &name, &PyList_Type, &records, &keep,
                          &version))
        return NULL;
    PyObject *self = read_tensors(records, &tensors) ? weights_new(type, NULL, keep) : NULL;
    if (self)
        self = object_or_raise(self, WITHOUT_GIL(tl_model_publish(
                                         HANDLE(agent)->as_agent, name, tensors.at, tensors.count,
                                         (uint64_t)version, &HANDLE(self)->as_model)));
    PyMem_Free(tensors.at);
    return self;
}

/* Takes the public Model, which has _settle(), and a timeout. */
static PyObject *make_update(PyObject *self, PyObject *args)
{
    PyObject *model, *seconds;
    if (!PyArg_ParseTuple(args, "OO", &model, &seconds))
        return NULL;
    PyObject *parts = PyTuple_Pack(3, self, model, seconds);
    PyObject *update = parts ? handle_new(update_type, parts) : NULL;
    Py_XDECREF(parts);
    return update;
}

static PyObject *describe_model(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_model_info info;
    if (!succeeded(WITHOUT_GIL(tl_model_describe(HANDLE(self)->as_model, &info, sizeof info))))
        return NULL;
    typedef unsigned long long count;
    return Py_BuildValue("KKK", (count)info.version, (count)info.pulls, (count)info.region);
}

static PyMethodDef model_methods[] = {{"update", make_update, METH_VARARGS},
                                      {"describe", describe_model, METH_NOARGS},
                                      {"close", close_handle, METH_NOARGS},
                                      {0}};

DEFINE_WEIGHTS_TYPE(model, "towline._native.Model");

/* ---- Updates: handles whose `agent` is a tuple of these ---- */

/* Python code can be interrupted between any two bytecodes, and would leave an update open. */
enum { NATIVE_MODEL, PUBLIC_MODEL, TIMEOUT };

#define PART(update, number) PyTuple_GetItem(HANDLE(update)->agent, number)

static PyObject *begin_update(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_model *model = HANDLE(PART(self, NATIVE_MODEL))->as_model;
    tl_patience patience;
    if (!parse_patience(PART(self, TIMEOUT), &patience) ||
        !succeeded(WITHOUT_GIL(tl_model_begin_update(model, &patience))))
        return NULL;
    return Py_NewRef(PART(self, PUBLIC_MODEL));
}

static PyObject *end_update(PyObject *self, PyObject *const *error, Py_ssize_t count)
{
    tl_model *model = HANDLE(PART(self, NATIVE_MODEL))->as_model;
    bool has_raised = count && *error != Py_None;
    PyObject *result = has_raised ? Py_NewRef(Py_None)
                                  : PyObject_CallMethod(PART(self, PUBLIC_MODEL), "_settle", NULL);
    RUN_WITHOUT_GIL(tl_model_end_update(model, result && !has_raised)); /* unless it is closed */
    return result;
}

static PyMethodDef update_methods[] = {
    {"__enter__", begin_update, METH_NOARGS}, {"__exit__", METHOD(end_update), METH_FASTCALL}, {0}};

DEFINE_TYPE(update, "towline._native.Update", struct handle, Py_TPFLAGS_HAVE_GC | NO_CONSTRUCTOR,
            {Py_tp_dealloc, handle_free}, {Py_tp_traverse, handle_traverse},
            {Py_tp_methods, update_methods});

/* ---- Pulls ---- */

static tl_status create_pull(PyObject *self, const char *name, PyObject *owners,
                             const struct tensor_list *into)
{
    size_t count = (size_t)PyTuple_Size(owners);
    tl_peer **peers = PyMem_Calloc(count + 1, sizeof(tl_peer *));
    if (!peers) {
        PyErr_NoMemory();
        return TL_ERR_NO_MEMORY;
    }
    for (size_t i = 0; i < count; i++) {
        PyObject *owner = PyTuple_GetItem(owners, (Py_ssize_t)i);
        peers[i] = Py_TYPE(owner) == peer_type ? HANDLE(owner)->as_peer : NULL;
    }
    tl_status status =
        WITHOUT_GIL(tl_pull_create(HANDLE(HANDLE(self)->agent)->as_agent, name, peers, count,
                                   into->at, into->count, &HANDLE(self)->as_pull));
    PyMem_Free((void *)peers);
    return status;
}

/* With the GIL, because finding the plugin reads the environment. */
static tl_status create_load(PyObject *self, const char *path, PyObject *store,
                             const struct tensor_list *into)
{
    PyObject *agent = HANDLE(self)->agent;
    wait_until_unlocked(agent);
    return tl_pull_create_load(HANDLE(agent)->as_agent, HANDLE(store)->as_peer, path, into->at,
                               into->count, &HANDLE(self)->as_pull);
}

/* The source is a tuple of the peers' owners, or a store's. */
static PyObject *pull_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent, *source, *records, *keep;
    const char *name;
    struct tensor_list into;
    if (!PyArg_ParseTuple(args, "O!yOO!O", agent_type, &agent, &name, &source, &PyList_Type,
                          &records, &keep))
        return NULL;
    bool is_load = Py_TYPE(source) == peer_type;
    if (!is_load && !PyTuple_Check(source))
        return PyErr_Format(PyExc_TypeError, "expected peers or a store, not %R", source);
    PyObject *self = read_tensors(records, &into) ? weights_new(type, agent, keep) : NULL;
    if (self)
        self =
            object_or_raise(self, (is_load ? create_load : create_pull)(self, name, source, &into));
    PyMem_Free(into.at);
    return self;
}

static PyObject *post(PyObject *self, PyObject *args)
{
    tl_pull *pull = HANDLE(self)->as_pull;
    int gpu = -1;
    unsigned long long stream = 0;
    if (!PyArg_ParseTuple(args, "|iK", &gpu, &stream))
        return NULL;
    return none_or_raise(WITHOUT_GIL(
        gpu < 0 ? tl_pull_post(pull) : tl_pull_post_after(pull, gpu, (void *)(uintptr_t)stream)));
}

static tl_status attempt(void *self, int64_t timeout)
{
    return tl_pull_wait(HANDLE(self)->as_pull, timeout);
}

/* Gives whether the pull has succeeded by then. */
static PyObject *wait(PyObject *self, PyObject *seconds)
{
    int64_t timeout;
    tl_status status;
    if (!parse_timeout(seconds, &timeout) || !wait_interruptibly(attempt, self, timeout, &status))
        return NULL;
    return status < 0 ? raise_status(status) : PyBool_FromLong(status == TL_OK);
}

static tl_status run_cancel(void *pull, tl_region_id Py_UNUSED(none))
{
    tl_pull_cancel(pull);
    return TL_OK;
}

static PyObject *cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return none_or_raise(background_run_on(self, run_cancel, 0, !may_hang(self)));
}

static PyObject *describe_pull(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_pull_info info;
    if (!succeeded(WITHOUT_GIL(tl_pull_describe(HANDLE(self)->as_pull, &info, sizeof info))))
        return NULL;
    typedef unsigned long long count;
    return Py_BuildValue("iKKKKdd", info.status, (count)info.version, (count)info.bytes,
                         (count)info.bytes_done, (count)info.bytes_relayed,
                         (double)info.plan_duration / 1e9, (double)info.duration / 1e9);
}

static PyMethodDef pull_methods[] = {
    {"post", post, METH_VARARGS},         {"wait", wait, METH_O},
    {"cancel", cancel, METH_NOARGS},      {"describe", describe_pull, METH_NOARGS},
    {"close", close_handle, METH_NOARGS}, {0}};

DEFINE_WEIGHTS_TYPE(pull, "towline._native.Pull");
