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

/* There is no tp_clear: a cycle through a pin also runs through its agent's dict. The collector
 * must not see a memoryview here, because clearing one that is exported crashes CPython 3.11. */
static int pin_traverse(PyObject *self, visitproc visit, void *arg)
{
    PyObject *exporter = ((struct pin *)self)->view.obj;
    if (exporter && !PyMemoryView_Check(exporter))
        Py_VISIT(exporter);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void pin_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    PyBuffer_Release(&((struct pin *)self)->view);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

DEFINE_TYPE(pin, "towline._native.Pin", struct pin, Py_TPFLAGS_HAVE_GC | NO_CONSTRUCTOR,
            {Py_tp_dealloc, pin_dealloc}, {Py_tp_traverse, pin_traverse});

/* Takes over the view. A memoryview is pinned by a second one, which the collector can follow. */
static PyObject *pin_from(Py_buffer *view)
{
    bool is_memoryview = view->obj && PyMemoryView_Check(view->obj);
    PyObject *pin =
        is_memoryview ? PyMemoryView_FromObject(view->obj) : PyType_GenericAlloc(pin_type, 0);
    if (pin && !is_memoryview)
        ((struct pin *)pin)->view = *view;
    else
        PyBuffer_Release(view);
    return pin;
}

PyObject *buffer_locate(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!PyObject_CheckBuffer(object))
        Py_RETURN_NONE;
    Py_buffer view;
    /* No format is asked for: types such as bfloat16 have none. */
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES))
        return NULL;
    unsigned long long address = (uintptr_t)view.buf;
    Py_ssize_t size = view.len;
    bool read_only = view.readonly, is_contiguous = PyBuffer_IsContiguous(&view, 'C');
    return Py_BuildValue("NKnNNO", pin_from(&view), address, size, PyBool_FromLong(read_only),
                         PyBool_FromLong(is_contiguous), Py_None);
}

/* A pin, if the object's buffer covers the range; else None, and no thread has seen it pinned. */
PyObject *buffer_pin_covering(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object;
    unsigned long long address, size;
    if (!PyArg_ParseTuple(args, "OKK", &object, &address, &size))
        return NULL;
    if (!PyObject_CheckBuffer(object))
        Py_RETURN_NONE;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE)) {
        if (!PyErr_ExceptionMatches(PyExc_ValueError) && !PyErr_ExceptionMatches(PyExc_BufferError))
            return NULL;
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    uint64_t offset = address - (uintptr_t)view.buf;
    if (offset <= (uint64_t)view.len && size <= (uint64_t)view.len - offset)
        return pin_from(&view);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

/* An object that exports a writable buffer. */
struct bytes {
    PyObject_HEAD
    void *start;
    Py_ssize_t size;
};

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const struct bytes *bytes = (struct bytes *)self;
    return PyBuffer_FillInfo(view, self, bytes->start, bytes->size, false, flags);
}

static PyObject *shared_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size))
        return NULL;
    if (size < 0)
        return raise_as(TL_ERR_INVALID, "cannot allocate %zd bytes", size);
    struct bytes *self = (struct bytes *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->size = size;
    return object_or_raise((PyObject *)self,
                           WITHOUT_GIL(tl_memory_alloc((size_t)size, &self->start)));
}

static void shared_dealloc(PyObject *self)
{
    RUN_WITHOUT_GIL(tl_memory_free(((struct bytes *)self)->start));
    free_plain(self);
}

DEFINE_TYPE(shared, "towline._native.SharedBytes", struct bytes, 0, {Py_tp_new, shared_new},
            {Py_tp_dealloc, shared_dealloc}, {Py_bf_getbuffer, get_buffer});

/* A pool's block, which goes back on the pool's list once no array refers to this any more. */
struct pooled {
    struct bytes bytes;
    Py_buffer block;
    PyObject *free_blocks;
};

static PyObject *pooled_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    struct pooled *self = (struct pooled *)PyType_GenericAlloc(type, 0);
    PyObject *free_blocks;
    if (!self || !PyArg_ParseTuple(args, "w*nO!", &self->block, &self->bytes.size, &PyList_Type,
                                   &free_blocks)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->bytes.start = self->block.buf;
    self->bytes.size = Py_MAX(Py_MIN(self->bytes.size, self->block.len), 0);
    self->free_blocks = Py_NewRef(free_blocks);
    return (PyObject *)self;
}

static void pooled_dealloc(PyObject *self)
{
    struct pooled *pooled = (struct pooled *)self;
    if (pooled->free_blocks && PyList_Append(pooled->free_blocks, pooled->block.obj))
        PyErr_Clear();
    Py_XDECREF(pooled->free_blocks);
    PyBuffer_Release(&pooled->block);
    free_plain(self);
}

DEFINE_TYPE(pooled, "towline._native.PooledBytes", struct pooled, 0, {Py_tp_new, pooled_new},
            {Py_tp_dealloc, pooled_dealloc}, {Py_bf_getbuffer, get_buffer});
