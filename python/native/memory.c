/* Memory for Python: holding on to an object's buffer, and exporting Towline's own. */
#include "native.h"

/* An open buffer, which stops its owner from moving or freeing the memory. */
struct pin {
    PyObject_HEAD
    Py_buffer view;
};

static void free_plain(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void pin_dealloc(PyObject *self)
{
    PyBuffer_Release(&((struct pin *)self)->view);
    free_plain(self);
}

PyType_Spec pin_spec = {
    .name = "towline._native.Pin",
    .basicsize = sizeof(struct pin),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, pin_dealloc}, {0}},
};

PyObject *buffer_locate(PyObject *module, PyObject *object)
{
    (void)module;
    if (!PyObject_CheckBuffer(object))
        Py_RETURN_NONE;
    struct pin *pin = (struct pin *)PyType_GenericAlloc(pin_type, 0);
    /* No format is asked for: types such as bfloat16 have none. */
    if (!pin || PyObject_GetBuffer(object, &pin->view, PyBUF_STRIDES)) {
        Py_XDECREF((PyObject *)pin);
        return NULL;
    }
    return Py_BuildValue("NKnNNO", pin, (unsigned long long)(uintptr_t)pin->view.buf, pin->view.len,
                         PyBool_FromLong(pin->view.readonly),
                         PyBool_FromLong(PyBuffer_IsContiguous(&pin->view, 'C')), Py_None);
}

struct shared {
    PyObject_HEAD
    void *bytes;
    Py_ssize_t size;
};

static PyObject *shared_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size))
        return NULL;
    if (size < 0)
        return raise_as(TL_ERR_INVALID, "cannot allocate %zd bytes", size);
    struct shared *self = (struct shared *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->size = size;
    tl_status status = tl_memory_alloc((size_t)size, &self->bytes);
    if (!status)
        return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return raise_status(status);
}

static int shared_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct shared *shared = (struct shared *)self;
    return PyBuffer_FillInfo(view, self, shared->bytes, shared->size, false, flags);
}

static void shared_dealloc(PyObject *self)
{
    tl_memory_free(((struct shared *)self)->bytes);
    free_plain(self);
}

PyType_Spec shared_spec = {
    .name = "towline._native.SharedBytes",
    .basicsize = sizeof(struct shared),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, shared_new},
                             {Py_tp_dealloc, shared_dealloc},
                             {Py_bf_getbuffer, shared_get_buffer},
                             {0}},
};
