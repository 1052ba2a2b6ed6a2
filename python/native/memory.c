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

/* A pool's block, which goes back on the pool's list once no array refers to this any more. */
struct lent {
    PyObject_HEAD
    Py_buffer block;
    Py_ssize_t size;
    PyObject *free_blocks;
};

static PyObject *lent_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    struct lent *self = (struct lent *)PyType_GenericAlloc(type, 0);
    PyObject *free_blocks;
    if (!self ||
        !PyArg_ParseTuple(args, "w*nO!", &self->block, &self->size, &PyList_Type, &free_blocks)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->size = Py_MAX(Py_MIN(self->size, self->block.len), 0);
    self->free_blocks = Py_NewRef(free_blocks);
    return (PyObject *)self;
}

static int lent_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct lent *lent = (struct lent *)self;
    return PyBuffer_FillInfo(view, self, lent->block.buf, lent->size, false, flags);
}

static void lent_dealloc(PyObject *self)
{
    struct lent *lent = (struct lent *)self;
    if (lent->free_blocks && PyList_Append(lent->free_blocks, lent->block.obj))
        PyErr_Clear();
    Py_XDECREF(lent->free_blocks);
    PyBuffer_Release(&lent->block);
    free_plain(self);
}

PyType_Spec lent_spec = {
    .name = "towline._native.LentBytes",
    .basicsize = sizeof(struct lent),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, lent_new},
                             {Py_tp_dealloc, lent_dealloc},
                             {Py_bf_getbuffer, lent_get_buffer},
                             {0}},
};
