/* towline.wait_any().
 *
 * Transfers end roughly in the order of their posts, so a long collection is first sampled at its
 * ends, in growing steps. A call then costs in proportion to how far in the first ended one lies.
 * Each sample is a copy, because other threads may change the collection while the GIL is released.
 */
#include "native.h"

#define FIRST_STEP 8
#define GROWTH 8

struct candidates {
    tl_transfer **transfers;
    size_t count, ended;
};

static tl_status attempt(void *argument, int64_t timeout)
{
    struct candidates *candidates = argument;
    return tl_transfer_wait_any(candidates->transfers, candidates->count, timeout,
                                &candidates->ended);
}

static bool gather(PyObject *list, struct candidates *candidates)
{
    for (size_t i = 0; i < candidates->count; i++) {
        PyObject *object = PyList_GetItem(list, (Py_ssize_t)i);
        if (Py_TYPE(object) != transfer_type)
            return PyErr_Format(PyExc_TypeError, "expected a Transfer, not %R", Py_TYPE(object));
        candidates->transfers[i] = HANDLE(object)->as_transfer;
    }
    return candidates->count || raise_as(TL_ERR_INVALID, "there are no transfers to wait for");
}

/* Takes over the list, which may be NULL. After the timeout it gives NULL with no exception. */
static PyObject *wait_among(PyObject *list, int64_t timeout)
{
    if (!list)
        return NULL;
    struct candidates candidates = {.count = (size_t)PyList_Size(list)};
    candidates.transfers = PyMem_Malloc(candidates.count * sizeof(tl_transfer *));
    tl_status status = TL_PENDING;
    if (!candidates.transfers)
        PyErr_NoMemory();
    else if (gather(list, &candidates))
        wait_interruptibly(attempt, &candidates, timeout, &status);
    PyObject *ended = status != TL_PENDING && succeeded(status)
                          ? Py_NewRef(PyList_GetItem(list, (Py_ssize_t)candidates.ended))
                          : NULL;
    PyMem_Free(candidates.transfers);
    Py_DECREF(list);
    return ended;
}

/* The first `step` items, and of a list or a tuple also the last `step`. */
static PyObject *sample(PyObject *collection, Py_ssize_t step)
{
    PyObject *iterator = PyObject_GetIter(collection), *list = iterator ? PyList_New(0) : NULL;
    bool has_tail = PyList_Check(collection) || PyTuple_Check(collection);
    for (Py_ssize_t i = 0; list && i < (has_tail ? 2 * step : step); i++) {
        PyObject *item =
            i < step ? PyIter_Next(iterator) : PySequence_GetItem(collection, step - 1 - i);
        if (item ? PyList_Append(list, item) : !!PyErr_Occurred())
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    Py_XDECREF(iterator);
    return list;
}

PyObject *transfer_wait_any(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *transfers, *seconds, *ended;
    int64_t timeout;
    if (!PyArg_ParseTuple(args, "OO", &transfers, &seconds) || !parse_timeout(seconds, &timeout))
        return NULL;
    for (Py_ssize_t step = FIRST_STEP;
         has_length(transfers) && PyObject_Length(transfers) > 4 * step; step *= GROWTH) {
        if ((ended = wait_among(sample(transfers, step), 0)) || PyErr_Occurred())
            return ended;
    }
    if (PyErr_Occurred())
        return NULL;
    if ((ended = wait_among(PySequence_List(transfers), timeout)) || PyErr_Occurred())
        return ended;
    return raise_as(TL_PENDING, "all of the transfers are still running after %S s", seconds);
}
