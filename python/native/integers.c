/* Integers from arrays, tensors and sequences. Nothing is ever truncated, rounded or wrapped, and
 * booleans are refused, because a mask would be misread as block numbers. */
#include "native.h"

static bool refuse(PyObject *object, const char *why)
{
    PyErr_Format(PyExc_TypeError, "expected integers in one dimension, but this %R %s",
                 Py_TYPE(object), why);
    return false;
}

/* These two leave `first` NULL where the object has to be read item by item instead. */

static bool borrow_buffer(PyObject *object, struct integers *integers)
{
    Py_buffer *view = &integers->view;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO))
        return false;
    if (view->ndim != 1)
        return refuse(object, "has more or fewer");
    const char *format = view->format ? view->format : "B";
    format += *format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>');
    if (!*format || format[1] || !strchr("bhilqnBHILQN", *format))
        return true;
    integers->first = view->buf;
    integers->count = view->len / view->itemsize;
    integers->step = view->strides ? view->strides[0] : view->itemsize;
    integers->type = (tl_index_type)(*format >= 'a' ? -view->itemsize : view->itemsize);
    return true;
}

static bool borrow_tensor(PyObject *object, struct integers *integers)
{
    struct tensor tensor;
    if (!(integers->capsule = dlpack_export(object, &tensor)))
        return false;
    if (tensor.dimensions != 1)
        return refuse(object, "has more or fewer");
    if (tensor.shape[0] && (tensor.type_code > 1 || tensor.item_size > 8))
        return refuse(object, "holds another type");
    if (tensor.device_type != DLPACK_CPU && tensor.device_type != DLPACK_CUDA_HOST)
        return refuse(object, "is not on the CPU");
    integers->first = tensor.shape[0] ? tensor.data : NULL;
    integers->count = tensor.shape[0];
    integers->step = (tensor.strides ? tensor.strides[0] : 1) * tensor.item_size;
    integers->type = (tl_index_type)(tensor.type_code ? tensor.item_size : -tensor.item_size);
    return true;
}

static bool read_item(PyObject *item, Py_ssize_t position, enum integer_form form, uint64_t *value)
{
    if (PyBool_Check(item))
        return refuse(item, "is a truth value");
    PyObject *integer = PyNumber_Index(item);
    if (!integer)
        return false;
    *value = form == AS_INDICES ? (uint64_t)PyLong_AsLongLong(integer)
                                : PyLong_AsUnsignedLongLong(integer);
    bool fits = *value != UINT64_MAX || !PyErr_Occurred();
    if (!fits) {
        PyErr_Clear();
        raise_as(TL_ERR_RANGE, "%s %S at position %zd is out of range",
                 form == AS_INDICES ? "index" : "the value", integer, position);
    }
    Py_DECREF(integer);
    return fits;
}

static bool read_items(PyObject *object, enum integer_form form, struct integers *integers)
{
    PyObject *items = PySequence_Tuple(object);
    if (!items)
        return false;
    Py_ssize_t count = PyTuple_Size(items);
    uint64_t *values = integers->copy = PyMem_Calloc((size_t)count, sizeof *values);
    bool ok = values || PyErr_NoMemory();
    for (Py_ssize_t i = 0; values && ok && i < count; i++)
        ok = read_item(PyTuple_GetItem(items, i), i, form, &values[i]);
    Py_DECREF(items);
    integers->first = integers->copy;
    integers->count = count;
    integers->step = sizeof *values;
    integers->type = TL_INT64;
    return ok;
}

static bool compact(struct integers *integers, Py_ssize_t width)
{
    char *copy = integers->copy = PyMem_Calloc((size_t)integers->count, (size_t)width);
    if (!copy)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < integers->count; i++)
        memcpy(copy + i * width, integers->first + i * integers->step, (size_t)width);
    integers->first = copy;
    integers->step = width;
    return true;
}

bool integers_from(PyObject *object, enum integer_form form, struct integers *integers)
{
    *integers = (struct integers){0};
    if (PyObject_CheckBuffer(object)) {
        if (!borrow_buffer(object, integers))
            return false;
    } else if (!PyList_Check(object) && PyObject_HasAttrString(object, "__dlpack__")) {
        if (!borrow_tensor(object, integers))
            return false;
    }
    Py_ssize_t width = abs(integers->type);
    if (!integers->first || (form == AS_COLUMN && width != sizeof(uint64_t)))
        return read_items(object, form, integers);
    return form == AS_COLUMN || integers->step == width || compact(integers, width);
}

bool is_one_integer(PyObject *object)
{
    if (!PyIndex_Check(object))
        return false;
    if (!PyObject_HasAttrString(object, "__len__"))
        return true;
    /* An array of no dimensions has __len__, but no length. Torch's __index__ takes a boolean. */
    if (PyObject_Length(object) >= 0)
        return false;
    PyErr_Clear();
    PyObject *item = PyObject_CallMethod(object, "item", NULL);
    bool is_integer = item && PyLong_CheckExact(item);
    Py_XDECREF(item);
    PyErr_Clear();
    return is_integer;
}

bool integers_column(PyObject *object, struct integers *integers, Py_ssize_t *rows)
{
    if (is_one_integer(object)) {
        PyObject *single = PyTuple_Pack(1, object);
        bool ok = single && integers_from(single, AS_COLUMN, integers);
        Py_XDECREF(single);
        integers->step = 0;
        return ok;
    }
    if (!integers_from(object, AS_COLUMN, integers))
        return false;
    if (*rows >= 0 && *rows != integers->count)
        return raise_as(TL_ERR_INVALID,
                        "unequal lengths: one argument has %zd values and another %zd", *rows,
                        integers->count);
    *rows = integers->count;
    return true;
}

uint64_t integers_at(const struct integers *integers, Py_ssize_t position)
{
    const char *item = integers->first + position * integers->step;
    size_t width = (size_t)abs(integers->type);
    uint64_t value = 0, sign = integers->type < 0 ? (uint64_t)1 << (8 * width - 1) : 0;
    if (width == sizeof value)
        memcpy(&value, item, sizeof value);
    else
        memcpy((char *)&value + (PY_LITTLE_ENDIAN ? 0 : sizeof value - width), item, width);
    return (value ^ sign) - sign;
}

void integers_release(struct integers *integers)
{
    PyBuffer_Release(&integers->view);
    Py_XDECREF(integers->capsule);
    PyMem_Free(integers->copy);
}
