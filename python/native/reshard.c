/* What towline.Tensor needs. It keeps an axis's ids as bytes, of int64 values. */
#include "native.h"

static PyObject *checked_ids(const struct integers *ids, uint64_t limit)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, ids->count * (Py_ssize_t)sizeof(uint64_t));
    char *next = bytes ? PyBytes_AsString(bytes) : NULL;
    for (Py_ssize_t i = 0; bytes && i < ids->count; i++, next += sizeof(uint64_t)) {
        uint64_t id = integers_at(ids, i);
        memcpy(next, &id, sizeof id);
        if (id < limit)
            continue;
        Py_CLEAR(bytes);
        bool is_negative = ids->type < 0 && id > INT64_MAX;
        raise_as(TL_ERR_RANGE, "index %s%llu at position %zd is out of range: the axis has %llu",
                 is_negative ? "-" : "", (unsigned long long)(is_negative ? -id : id), i,
                 (unsigned long long)limit);
    }
    return bytes;
}

PyObject *reshard_read_ids(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object;
    unsigned long long limit;
    if (!PyArg_ParseTuple(args, "OK", &object, &limit))
        return NULL;
    struct integers ids;
    PyObject *bytes = indices_read(object, &ids) ? checked_ids(&ids, limit) : NULL;
    integers_release(&ids);
    return bytes;
}

PyObject *reshard_blocks(PyObject *blocks, PyObject *args)
{
    long long offset, size;
    PyObject *tuples;
    if (!PyArg_ParseTuple(args, "LLO!", &offset, &size, &PyTuple_Type, &tuples))
        return NULL;
    tl_axis axes[TL_MAX_AXES];
    Py_ssize_t rank = PyTuple_Size(tuples);
    if (rank > TL_MAX_AXES)
        return raise_as(TL_ERR_LIMIT, "a tensor has at most %d axes, not %zd", TL_MAX_AXES, rank);
    for (Py_ssize_t i = 0; i < rank; i++) {
        long long count, stride;
        const char *ids;
        Py_ssize_t bytes;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuples, i), "LLz#", &count, &stride, &ids, &bytes))
            return NULL;
        axes[i] =
            (tl_axis){(uint64_t)count, stride, ids, (size_t)bytes / sizeof(int64_t), TL_INT64};
    }
    tl_layout *layout = NULL;
    tl_status status = WITHOUT_GIL(tl_layout_reshard(HANDLE(blocks)->as_layout, (uint64_t)offset,
                                                     (uint64_t)size, axes, (size_t)rank, &layout));
    return blocks_wrap(HANDLE(blocks)->agent, status, layout);
}
