/* A completion queue, for towline._asyncio. */
#include "native.h"

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *agent;
    if (!PyArg_ParseTuple(args, "O!", agent_type, &agent))
        return NULL;
    PyObject *self = handle_new(type, agent);
    tl_status status =
        self ? tl_queue_create(HANDLE(agent)->as_agent, &HANDLE(self)->as_queue) : TL_OK;
    if (!status)
        return self;
    raise_status(status);
    Py_DECREF(self);
    return NULL;
}

static void dealloc(PyObject *self)
{
    tl_queue_release(HANDLE(self)->as_queue);
    handle_free(self);
}

static PyObject *descriptor(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyLong_FromLong(tl_queue_fd(HANDLE(self)->as_queue));
}

static PyObject *watch(PyObject *self, PyObject *args)
{
    PyObject *watched;
    unsigned long long tag;
    if (!PyArg_ParseTuple(args, "OK", &watched, &tag))
        return NULL;
    tl_queue *queue = HANDLE(self)->as_queue;
    if (Py_TYPE(watched) == lease_type)
        return none_or_raise(tl_queue_watch_lease(queue, HANDLE(watched)->as_lease, tag));
    if (Py_TYPE(watched) == transfer_type)
        return none_or_raise(tl_queue_watch(queue, HANDLE(watched)->as_transfer, tag));
    return PyErr_Format(PyExc_TypeError, "expected a Transfer or a Lease, not %R",
                        Py_TYPE(watched));
}

static PyObject *take(PyObject *self, PyObject *unused)
{
    (void)unused;
    uint64_t tag;
    tl_status status = tl_queue_take(HANDLE(self)->as_queue, &tag);
    if (status == TL_PENDING)
        Py_RETURN_NONE;
    return status ? raise_status(status) : PyLong_FromUnsignedLongLong(tag);
}

static PyMethodDef methods[] = {{"fileno", descriptor, METH_NOARGS},
                                {"watch", watch, METH_VARARGS},
                                {"take", take, METH_NOARGS},
                                {0}};

PyType_Spec queue_spec = {
    .name = "towline._native.Queue",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, create},
                             {Py_tp_dealloc, dealloc},
                             {Py_tp_traverse, handle_traverse},
                             {Py_tp_methods, methods},
                             {0}},
};
