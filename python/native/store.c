/* The calls behind towline.Store. Names come as bytes, already encoded. A call that may hang on a
 * disk or wait for a server is a background call. */
#include "background.h"

#include "platform/error.h"

#define NAMES_AT_ONCE 1024 /* an interrupted query ends after that many */

struct opening {
    struct background_call call;
    const char *kind;
    struct option_list options;
    tl_peer *store;
};

_Static_assert(sizeof(struct opening) <= MAX_CALL_SIZE, "the largest call must fit");

static tl_status run_open(struct background_call *call)
{
    struct opening *opening = (struct opening *)call;
    return tl_store_open(HANDLE(call->self)->as_agent, opening->kind, opening->options.at,
                         opening->options.count, &opening->store);
}

static void undo_open(struct background_call *call)
{
    tl_peer *store = ((struct opening *)call)->store;
    tl_peer_remove(store);
    tl_peer_release(store);
}

PyObject *store_open(PyObject *agent, PyObject *args)
{
    struct opening opening = {
        {run_open, undo_open, agent, args, .keeps_gil = true, .starts_threads = true}};
    if (!PyArg_ParseTuple(args, "sO&", &opening.kind, parse_options, &opening.options))
        return NULL;
    wait_until_unlocked(agent);
    tl_status status = background_run(&opening.call, sizeof opening);
    if (status)
        return raise_status(status);
    tl_peer_info info;
    if (!WITHOUT_GIL(tl_peer_describe(opening.store, &info, sizeof info)) && info.transport &&
        !strcmp(info.transport, "file"))
        AGENT(agent)->has_files = true;
    return peer_wrap(agent, opening.store);
}

static tl_status close_store(void *store, tl_region_id Py_UNUSED(none))
{
    return tl_peer_remove(store);
}

PyObject *store_remove(PyObject *store, PyObject *Py_UNUSED(unused))
{
    return none_or_raise(background_run_on(store, close_store, 0, false));
}

static bool has_files(PyObject *store)
{
    return AGENT(HANDLE(store)->agent)->has_files;
}

struct item_call {
    struct background_call call;
    const char *name; /* NULL with a descriptor */
    int fd;
    unsigned flags;
    long long size;
    tl_region_info info;
};

static tl_status run_register(struct background_call *call)
{
    struct item_call *item = (struct item_call *)call;
    tl_peer *store = HANDLE(call->self)->as_peer;
    tl_region_info *info = &item->info;
    return item->name
               ? tl_store_register(store, item->name, item->flags, item->size, info, sizeof *info)
               : tl_store_register_fd(store, item->fd, item->size, info, sizeof *info);
}

static void undo_register(struct background_call *call)
{
    tl_store_deregister(HANDLE(call->self)->as_peer, ((struct item_call *)call)->info.id);
}

/* The item's fields go into the caller's list, as in registration.c. */
PyObject *store_register(PyObject *store, PyObject *args)
{
    struct item_call item = {{run_register, undo_register, store, args}};
    PyObject *made;
    bool is_fd = PyTuple_Size(args) && PyLong_Check(PyTuple_GetItem(args, 0));
    if (!PyArg_ParseTuple(args, is_fd ? "iILO!" : "yILO!",
                          is_fd ? (void *)&item.fd : (void *)&item.name, &item.flags, &item.size,
                          &PyList_Type, &made))
        return NULL;
    /* An object's server is asked only for its size. */
    item.call.is_quick = !has_files(store) && item.size != TL_ITEM_SIZE;
    if (!succeeded(background_run(&item.call, sizeof item)))
        return NULL;
    PyObject *fields = region_tuple(&item.info);
    bool ok = fields && !PyList_Append(made, fields);
    Py_XDECREF(fields);
    if (!ok)
        RUN_WITHOUT_GIL(undo_register(&item.call));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static tl_status deregister_item(void *store, tl_region_id item)
{
    return tl_store_deregister(store, item);
}

PyObject *store_deregister(PyObject *store, PyObject *id)
{
    return none_or_raise(background_run_on(store, deregister_item,
                                           PyLong_AsUnsignedLongLongMask(id), !has_files(store)));
}

struct query {
    struct background_call call;
    size_t count;
    int64_t *sizes;
    const char **names;
};

static tl_status run_query(struct background_call *call)
{
    const struct query *query = (struct query *)call;
    tl_status status;
    size_t done = 0;
    do {
        size_t count = Py_MIN(query->count - done, NAMES_AT_ONCE);
        status = tl_store_query(HANDLE(call->self)->as_peer, query->names + done, count,
                                query->sizes + done);
        done += count;
        if (call->is_abandoned || background_is_cancelled())
            return FAIL(TL_ERR_CANCELLED, "the query was interrupted");
    } while (!status && done < query->count);
    return status;
}

/* `arguments` holds the tuple of names, and a bytearray with room for the query's two arrays. */
static PyObject *query_names(PyObject *store, PyObject *arguments, Py_ssize_t count)
{
    PyObject *names = PyTuple_GetItem(arguments, 0);
    int64_t *sizes = (int64_t *)PyByteArray_AsString(PyTuple_GetItem(arguments, 1));
    struct query query = {
        {run_query, NULL, store, arguments}, (size_t)count, sizes, (const char **)(sizes + count)};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(names, i), "y", &query.names[i]))
            return NULL;
    }
    PyObject *list =
        succeeded(background_run(&query.call, sizeof query)) ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *entry = sizes[i] < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(sizes[i]);
        if (!entry || PyList_SetItem(list, i, entry))
            Py_CLEAR(list);
    }
    return list;
}

PyObject *store_query(PyObject *store, PyObject *names)
{
    Py_ssize_t count = PyTuple_Size(names), each = sizeof(int64_t) + sizeof(char *);
    PyObject *arguments =
        count < 0 ? NULL
                  : Py_BuildValue("ON", names, PyByteArray_FromStringAndSize(NULL, count * each));
    PyObject *list = arguments ? query_names(store, arguments, count) : NULL;
    Py_XDECREF(arguments);
    return list;
}
