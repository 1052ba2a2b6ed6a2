/* The calls behind towline.Store. Names come as bytes, already encoded. */
#include "native.h"

PyObject *store_open(PyObject *agent, PyObject *args)
{
    const char *kind;
    struct option_list options;
    if (!PyArg_ParseTuple(args, "sO&", &kind, parse_options, &options))
        return NULL;
    wait_until_unlocked(agent);
    tl_peer *store;
    tl_status status =
        tl_store_open(HANDLE(agent)->as_agent, kind, options.at, options.count, &store);
    return status ? raise_status(status) : peer_wrap(agent, store, false);
}

/* The item's fields go into the caller's list, as in registration.c. */
PyObject *store_register(PyObject *self, PyObject *args)
{
    const char *name = NULL;
    int fd = -1;
    unsigned flags;
    long long size;
    PyObject *made;
    bool is_fd = PyTuple_Size(args) && PyLong_Check(PyTuple_GetItem(args, 0));
    if (is_fd ? !PyArg_ParseTuple(args, "iILO!", &fd, &flags, &size, &PyList_Type, &made)
              : !PyArg_ParseTuple(args, "yILO!", &name, &flags, &size, &PyList_Type, &made))
        return NULL;
    tl_peer *store = HANDLE(self)->as_peer;
    tl_region_info info;
    tl_status status;
    WITHOUT_GIL(status, is_fd ? tl_store_register_fd(store, fd, size, &info, sizeof info)
                              : tl_store_register(store, name, flags, size, &info, sizeof info));
    if (status)
        return raise_status(status);
    PyObject *fields = region_tuple(&info);
    bool ok = fields && !PyList_Append(made, fields);
    Py_XDECREF(fields);
    if (ok)
        Py_RETURN_NONE;
    RUN_WITHOUT_GIL(tl_store_deregister(store, info.id));
    return NULL;
}

PyObject *store_deregister(PyObject *self, PyObject *args)
{
    unsigned long long id;
    if (!PyArg_ParseTuple(args, "K", &id))
        return NULL;
    tl_status status;
    WITHOUT_GIL(status, tl_store_deregister(HANDLE(self)->as_peer, id));
    return none_or_raise(status);
}

static PyObject *ask(tl_peer *store, PyObject *objects, const char **names, int64_t *sizes)
{
    Py_ssize_t count = PyTuple_Size(objects);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(objects, i), "y", &names[i]))
            return NULL;
    }
    tl_status status;
    WITHOUT_GIL(status, tl_store_query(store, names, (size_t)count, sizes));
    PyObject *list = status ? raise_status(status) : PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *size = sizes[i] < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(sizes[i]);
        if (!size || PyList_SetItem(list, i, size))
            Py_CLEAR(list);
    }
    return list;
}

PyObject *store_query(PyObject *self, PyObject *objects)
{
    Py_ssize_t count = PyTuple_Size(objects);
    if (count < 0)
        return NULL;
    const char **names = PyMem_Calloc((size_t)count, sizeof *names);
    int64_t *sizes = PyMem_Calloc((size_t)count, sizeof *sizes);
    PyObject *list =
        names && sizes ? ask(HANDLE(self)->as_peer, objects, names, sizes) : PyErr_NoMemory();
    PyMem_Free(names);
    PyMem_Free(sizes);
    return list;
}
