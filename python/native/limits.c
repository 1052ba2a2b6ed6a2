/* Refusing a request that is past a limit before anything is allocated for it. A range or a
 * broadcast array can stand for more items than there is memory for. */
#include "native.h"

const struct limit block_limit = {TL_MAX_BLOCKS, "a list", "blocks or ids"};

bool limit_check(const struct limit *limit, uint64_t items)
{
    return (unsigned __int128)items * Py_MAX(limit->each, 1) <= limit->most ||
           raise_as(TL_ERR_LIMIT, "%s holds at most %llu %s; split the request", limit->holder,
                    (unsigned long long)limit->most, limit->things);
}

bool has_length(PyObject *object)
{
    return PyType_GetSlot(Py_TYPE(object), Py_sq_length) ||
           PyType_GetSlot(Py_TYPE(object), Py_mp_length);
}

/* Such iterators as itertools.repeat() know their length. */
static bool check_hint(PyObject *iterable, const struct limit *limit)
{
    if (!PyObject_HasAttrString(iterable, "__length_hint__"))
        return true;
    PyObject *hint = PyObject_CallMethod(iterable, "__length_hint__", NULL);
    if (!hint && !PyErr_ExceptionMatches(PyExc_TypeError))
        return false;
    Py_ssize_t count = hint ? PyNumber_AsSsize_t(hint, NULL) : 0;
    Py_XDECREF(hint);
    PyErr_Clear();
    return count < 0 || limit_check(limit, (uint64_t)count);
}

static PyObject *list_unsized(PyObject *iterable, const struct limit *limit)
{
    PyObject *iterator = PyObject_GetIter(iterable), *list = iterator ? PyList_New(0) : NULL;
    uint64_t count = 0;
    for (PyObject *item; list && (item = PyIter_Next(iterator)); Py_DECREF(item)) {
        if (!limit_check(limit, ++count) || PyList_Append(list, item))
            Py_CLEAR(list);
    }
    if (PyErr_Occurred())
        Py_CLEAR(list);
    Py_XDECREF(iterator);
    return list;
}

PyObject *list_within(PyObject *iterable, const struct limit *limit)
{
    if (!has_length(iterable))
        return check_hint(iterable, limit) ? list_unsized(iterable, limit) : NULL;
    Py_ssize_t length = PyObject_Length(iterable);
    if (length < 0 && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return NULL;
    PyErr_Clear();
    return limit_check(limit, (uint64_t)length) ? PySequence_List(iterable) : NULL;
}
