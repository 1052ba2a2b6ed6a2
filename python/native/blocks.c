/* towline.Blocks: a layout. */
#include "native.h"

PyObject *blocks_wrap(PyObject *agent, tl_status status, tl_layout *layout)
{
    if (status)
        return raise_status(status);
    PyObject *self = handle_new(blocks_type, agent);
    if (self)
        HANDLE(self)->as_layout = layout;
    else
        tl_layout_release(layout);
    return self;
}

PyObject *blocks_from(PyObject *object)
{
    if (Py_TYPE(object) == blocks_type)
        return Py_NewRef(object);
    PyObject *blocks = NULL;
    if (PyObject_HasAttrString(object, "_as_blocks") &&
        !(blocks = PyObject_CallMethod(object, "_as_blocks", NULL)))
        return NULL;
    if (blocks && Py_TYPE(blocks) == blocks_type)
        return blocks;
    Py_XDECREF(blocks);
    return PyErr_Format(PyExc_TypeError,
                        "expected Blocks, a Region or a Tensor, not %R; register memory first",
                        Py_TYPE(object));
}

static void dealloc(PyObject *self)
{
    tl_layout_release(HANDLE(self)->as_layout);
    handle_free(self);
}

static Py_ssize_t length(PyObject *self)
{
    return (Py_ssize_t)tl_layout_blocks(HANDLE(self)->as_layout);
}

static PyObject *slice(PyObject *self, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step)
{
    tl_layout *layout = NULL;
    tl_status status =
        tl_layout_slice(HANDLE(self)->as_layout, (uint64_t)first, (uint64_t)count, step, &layout);
    return blocks_wrap(HANDLE(self)->agent, status, layout);
}

/* A negative number does not count from the end: -1 is how block tables mark an empty slot. */
static PyObject *one(PyObject *self, PyObject *key)
{
    Py_ssize_t index = PyNumber_AsSsize_t(key, NULL);
    if (PyErr_Occurred())
        return NULL;
    if (index < 0 || index >= length(self))
        return raise_as(TL_ERR_RANGE, "index %S is out of range: there are %zd blocks", key,
                        length(self));
    return slice(self, index, 1, 1);
}

static PyObject *item(PyObject *self, Py_ssize_t index)
{
    return slice(self, index, 1, 1);
}

tl_layout *blocks_select(PyObject *self, PyObject *numbers)
{
    struct integers indices;
    tl_layout *layout = NULL;
    if (indices_read(numbers, &indices))
        succeeded(WITHOUT_GIL_IF_LONG(
            indices.count, tl_layout_select(HANDLE(self)->as_layout, indices.first,
                                            (size_t)indices.count, indices.type, &layout)));
    integers_release(&indices);
    return layout;
}

static PyObject *subscript(PyObject *self, PyObject *key)
{
    if (PySlice_Check(key)) {
        Py_ssize_t first, end, step;
        if (PySlice_Unpack(key, &first, &end, &step))
            return NULL;
        Py_ssize_t count = PySlice_AdjustIndices(length(self), &first, &end, step);
        return slice(self, first, count, step);
    }
    if (is_one_integer(key) && !PyBool_Check(key))
        return one(self, key);
    tl_layout *layout = blocks_select(self, key);
    return layout ? blocks_wrap(HANDLE(self)->agent, TL_OK, layout) : NULL;
}

static PyObject *get_nbytes(PyObject *self, void *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(tl_layout_bytes(HANDLE(self)->as_layout));
}

static PyObject *repr(PyObject *self)
{
    const tl_layout *layout = HANDLE(self)->as_layout;
    return PyUnicode_FromFormat("<Blocks of '%s': %zd, %llu bytes in all>",
                                tl_peer_name(tl_layout_owner(layout)), length(self),
                                (unsigned long long)tl_layout_bytes(layout));
}

/* Counts blocks on the way, because joining expands those that were chosen by number. */
static PyObject *gather_parts(PyObject *iterable)
{
    PyObject *iterator = PyObject_GetIter(iterable), *parts = iterator ? PyList_New(0) : NULL;
    uint64_t total = 0;
    for (PyObject *part; parts && (part = PyIter_Next(iterator)); Py_DECREF(part)) {
        PyObject *blocks = blocks_from(part);
        if (!blocks || !limit_check(&block_limit, total += (uint64_t)length(blocks)) ||
            PyList_Append(parts, blocks))
            Py_CLEAR(parts);
        Py_XDECREF(blocks);
    }
    if (PyErr_Occurred())
        Py_CLEAR(parts);
    Py_XDECREF(iterator);
    return parts;
}

static PyObject *join(PyObject *parts, tl_layout **layouts, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++)
        layouts[i] = HANDLE(PyList_GetItem(parts, i))->as_layout;
    if (!count)
        return raise_as(TL_ERR_INVALID, "there is nothing to concatenate");
    tl_layout *joined = NULL;
    tl_status status = WITHOUT_GIL(tl_layout_join(layouts, (size_t)count, &joined));
    return blocks_wrap(HANDLE(PyList_GetItem(parts, 0))->agent, status, joined);
}

PyObject *blocks_concat(PyObject *Py_UNUSED(module), PyObject *iterable)
{
    PyObject *parts = gather_parts(iterable);
    if (!parts)
        return NULL;
    tl_layout **layouts = PyMem_Calloc((size_t)PyList_Size(parts), sizeof(tl_layout *));
    PyObject *joined = layouts ? join(parts, layouts, PyList_Size(parts)) : PyErr_NoMemory();
    PyMem_Free(layouts);
    Py_DECREF(parts);
    return joined;
}

static PyMethodDef methods[] = {{"_reshard", reshard_blocks, METH_VARARGS}, {0}};

static PyGetSetDef attributes[] = {{"nbytes", get_nbytes, NULL, "The size of all blocks together."},
                                   {0}};

PyType_Spec blocks_spec = {
    .name = "towline.Blocks",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots =
        (PyType_Slot[]){{Py_tp_doc, "An immutable, numbered list of blocks that have one "
                                    "owner.\n\nIndex it with a number, a slice, or an array or "
                                    "sequence of numbers."},
                        {Py_tp_dealloc, dealloc},
                        {Py_tp_traverse, handle_traverse},
                        {Py_tp_repr, repr},
                        {Py_tp_methods, methods},
                        {Py_tp_getset, attributes},
                        {Py_mp_length, length},
                        {Py_mp_subscript, subscript},
                        {Py_sq_item, item},
                        {0}},
};
