/* Integers from arrays, tensors and sequences. Nothing is ever truncated, rounded or wrapped, and
 * booleans are refused, because a mask would be misread as block numbers. */
#include "native.h"

enum integer_form { AS_INDICES /* contiguous */, AS_COLUMN /* 64 bits wide */ };

static bool refuse(PyObject *object, const char *why)
{
    PyErr_Format(PyExc_TypeError, "expected integers in one dimension, but this %R %s",
                 Py_TYPE(object), why);
    return false;
}

/* Both borrow_ functions leave `first` NULL where the object has to be read item by item instead.
 */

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
    if (!(integers->capsule = dlpack_export(object, &tensor, &(bool){0})))
        return false;
    int width = ITEM_SIZE(tensor);
    if (tensor.dimensions != 1)
        return refuse(object, "has more or fewer");
    if (tensor.shape[0] && (tensor.type_code > 1 || width > 8))
        return refuse(object, "holds another type");
    if (tensor.device_type != DLPACK_CPU && tensor.device_type != DLPACK_CUDA_HOST)
        return refuse(object, "is not on the CPU");
    integers->first = tensor.shape[0] ? tensor.data + tensor.byte_offset : NULL;
    integers->count = tensor.shape[0];
    integers->step = (tensor.strides ? tensor.strides[0] : 1) * width;
    integers->type = (tl_index_type)(tensor.type_code ? width : -width);
    return true;
}

static PyObject *to_integer(PyObject *item)
{
    if (PyBool_Check(item))
        refuse(item, "is a truth value");
    else if (has_length(item) && !is_one_integer(item))
        refuse(item, "is a truth value, or not one integer");
    else
        return PyNumber_Index(item);
    return NULL;
}

static bool read_item(PyObject *item, Py_ssize_t position, enum integer_form form, uint64_t *value)
{
    PyObject *integer = PyLong_CheckExact(item) ? Py_NewRef(item) : to_integer(item);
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

static bool read_items(PyObject *object, enum integer_form form, const struct limit *limit,
                       struct integers *integers)
{
    PyObject *items = list_within(object, limit);
    if (!items)
        return false;
    Py_ssize_t count = PyList_Size(items);
    uint64_t *values = integers->copy = PyMem_Calloc((size_t)count, sizeof *values);
    bool ok = values || PyErr_NoMemory();
    for (Py_ssize_t i = 0; values && ok && i < count; i++)
        ok = read_item(PyList_GetItem(items, i), i, form, &values[i]);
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

static bool integers_from(PyObject *object, enum integer_form form, const struct limit *limit,
                          struct integers *integers)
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
        return read_items(object, form, limit, integers);
    return limit_check(limit, (uint64_t)integers->count) &&
           (form == AS_COLUMN || integers->step == width || compact(integers, width));
}

bool indices_read(PyObject *object, struct integers *indices)
{
    return integers_from(object, AS_INDICES, &block_limit, indices);
}

bool is_one_integer(PyObject *object)
{
    if (!PyIndex_Check(object))
        return false;
    if (!has_length(object))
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

/* `rows` is -1 until an array sets it. */
static bool read_column(PyObject *object, const struct limit *limit, struct integers *column,
                        Py_ssize_t *rows)
{
    if (is_one_integer(object)) {
        *column = (struct integers){.first = (char *)&column->single, .count = 1, .type = TL_INT64};
        return read_item(object, 0, AS_COLUMN, &column->single);
    }
    if (!integers_from(object, AS_COLUMN, limit, column))
        return false;
    if (*rows >= 0 && *rows != column->count)
        return raise_as(TL_ERR_INVALID,
                        "unequal lengths: one argument has %zd values and another %zd",
                        column->count, *rows);
    *rows = column->count;
    return true;
}

Py_ssize_t columns_read(PyObject *const *objects, size_t count, const struct limit *limit,
                        struct integers *columns, Py_ssize_t rows)
{
    while (count--) {
        if (!read_column(objects[count], limit, &columns[count], &rows))
            return -1;
    }
    return rows < 0 ? 1 : rows;
}

static bool check_total(const struct integers *counts)
{
    uint64_t total = 0;
    for (Py_ssize_t row = 0; row < counts->count && total <= TL_MAX_BLOCKS; row++)
        total += Py_MIN(integers_at(counts, row), (uint64_t)TL_MAX_BLOCKS + 1);
    return limit_check(&block_limit, total);
}

/* The counts come first, so that too many blocks are refused before any column is copied. */
Py_ssize_t runs_read(PyObject *const *objects, size_t count, struct integers *columns)
{
    struct integers *counts = &columns[count - 1];
    struct limit limit = block_limit;
    Py_ssize_t rows = -1;
    if (!read_column(objects[count - 1], &limit, counts, &rows))
        return -1;
    uint64_t each = counts->count && !counts->step ? integers_at(counts, 0) : 0;
    limit.each = Py_MIN(each, (uint64_t)TL_MAX_BLOCKS + 1);
    if (rows >= 0 && !(counts->step ? check_total(counts) : limit_check(&limit, (uint64_t)rows)))
        return -1;
    return columns_read(objects, count - 1, &limit, columns, rows);
}

void columns_release(struct integers *columns, size_t count)
{
    while (count--)
        integers_release(&columns[count]);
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
