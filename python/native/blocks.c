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

static tl_layout *blocks_select(PyObject *self, PyObject *numbers)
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

tl_layout **blocks_layouts(PyObject *list)
{
    tl_layout **layouts = PyMem_Calloc((size_t)PyList_Size(list), sizeof(tl_layout *));
    for (Py_ssize_t i = 0; layouts && i < PyList_Size(list); i++) {
        PyObject *blocks = PyList_GetItem(list, i);
        layouts[i] = blocks == Py_None ? NULL : HANDLE(blocks)->as_layout;
    }
    return layouts ?: (void *)PyErr_NoMemory();
}

PyObject *blocks_concat(PyObject *Py_UNUSED(module), PyObject *iterable)
{
    PyObject *parts = gather_parts(iterable);
    if (!parts)
        return NULL;
    size_t count = (size_t)PyList_Size(parts);
    PyObject *joined = count ? NULL : raise_as(TL_ERR_INVALID, "there is nothing to concatenate");
    tl_layout **layouts = count ? blocks_layouts(parts) : NULL, *layout = NULL;
    if (layouts && succeeded(WITHOUT_GIL(tl_layout_join(layouts, count, &layout))))
        joined = blocks_wrap(HANDLE(PyList_GetItem(parts, 0))->agent, TL_OK, layout);
    PyMem_Free(layouts);
    Py_DECREF(parts);
    return joined;
}

static PyMethodDef methods[] = {{"_reshard", reshard_blocks, METH_VARARGS}, {0}};

static PyGetSetDef attributes[] = {{"nbytes", get_nbytes, NULL, "The size of all blocks together."},
                                   {0}};

PyDoc_STRVAR(doc, "An immutable, numbered list of blocks that have one owner.\n\n"
                  "Index it with a number, a slice, or an array or sequence of numbers.");

DEFINE_HANDLE_TYPE(blocks, "towline.Blocks", struct handle, NO_CONSTRUCTOR,
                   {Py_tp_doc, (char *)doc}, {Py_tp_repr, repr}, {Py_tp_getset, attributes},
                   {Py_mp_length, length}, {Py_mp_subscript, subscript}, {Py_sq_item, item});
