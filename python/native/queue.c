/* A completion queue, for towline._asyncio. */
#include "native.h"

#define TAKE_BATCH 256

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent;
    if (!PyArg_ParseTuple(args, "O!", agent_type, &agent))
        return NULL;
    PyObject *self = handle_new(type, agent);
    if (!self)
        return NULL;
    return object_or_raise(
        self, WITHOUT_GIL(tl_queue_create(HANDLE(agent)->as_agent, &HANDLE(self)->as_queue)));
}

DEFINE_DEALLOC(tl_queue_release)

static PyObject *descriptor(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(tl_queue_fd(HANDLE(self)->as_queue));
}

static PyObject *watch(PyObject *self, PyObject *args)
{
    PyObject *watched;
    unsigned long long tag;
    if (!PyArg_ParseTuple(args, "OK", &watched, &tag))
        return NULL;
    tl_queue *queue = HANDLE(self)->as_queue;
    const PyTypeObject *type = Py_TYPE(watched);
    if (type != lease_type && type != transfer_type && type != pull_type)
        return PyErr_Format(PyExc_TypeError, "expected a Transfer, a Lease or a Pull, not %R",
                            type);
    const struct handle *handle = HANDLE(watched);
    return none_or_raise(
        WITHOUT_GIL(type == lease_type  ? tl_queue_watch_lease(queue, handle->as_lease, tag)
                    : type == pull_type ? tl_queue_watch_pull(queue, handle->as_pull, tag)
                                        : tl_queue_watch(queue, handle->as_transfer, tag)));
}

static tl_status take_batch(tl_queue *queue, uint64_t tags[TAKE_BATCH], Py_ssize_t *count)
{
    tl_status status = TL_OK;
    while (*count < TAKE_BATCH && !(status = tl_queue_take(queue, &tags[*count])))
        ++*count;
    return status;
}

/* Gives some of the tags, as uint64 values. The descriptor stays readable if there are more. */
static PyObject *take(PyObject *self, PyObject *Py_UNUSED(unused))
{
    uint64_t tags[TAKE_BATCH];
    Py_ssize_t count = 0;
    tl_status status = WITHOUT_GIL(take_batch(HANDLE(self)->as_queue, tags, &count));
    return status < 0 ? raise_status(status)
                      : PyBytes_FromStringAndSize((char *)tags, count * (Py_ssize_t)sizeof *tags);
}

static PyMethodDef methods[] = {{"fileno", descriptor, METH_NOARGS},
                                {"watch", watch, METH_VARARGS},
                                {"take", take, METH_NOARGS},
                                {0}};

DEFINE_HANDLE_TYPE(queue, "towline._native.Queue", struct handle, 0, {Py_tp_new, create});
