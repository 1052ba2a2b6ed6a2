/* The calls behind towline.Store. Names come as bytes, already encoded. Each may hang on a disk or
 * wait for a server, so each is a background call. */
#include "background.h"

#define NAMES_AT_ONCE 1024 /* an interrupted query ends after that many */

static void *call_new(size_t size, tl_status (*run)(struct background_call *),
                      void (*undo)(struct background_call *))
{
    struct background_call *call = calloc(1, size);
    if (!call)
        return PyErr_NoMemory();
    call->run = run;
    call->undo = undo;
    return call;
}

struct opening {
    struct background_call call;
    tl_agent *agent;
    const char *kind;
    struct option_list options;
    tl_peer *store;
};

static tl_status run_open(struct background_call *call)
{
    struct opening *opening = (struct opening *)call;
    return tl_store_open(opening->agent, opening->kind, opening->options.at, opening->options.count,
                         &opening->store);
}

static void undo_open(struct background_call *call)
{
    tl_peer *store = ((struct opening *)call)->store;
    tl_peer_remove(store);
    tl_peer_release(store);
}

PyObject *store_open(PyObject *agent, PyObject *args)
{
    const char *kind;
    struct option_list options;
    struct opening *opening;
    if (!PyArg_ParseTuple(args, "sO&", &kind, parse_options, &options) ||
        !(opening = call_new(sizeof *opening, run_open, undo_open)))
        return NULL;
    opening->call.keeps_gil = opening->call.starts_threads = true;
    opening->agent = HANDLE(agent)->as_agent;
    opening->kind = kind;
    opening->options = options;
    wait_until_unlocked(agent);
    if (!background_call_make(&opening->call, agent, args))
        return NULL;
    tl_peer *store = opening->store;
    free(opening);
    return peer_wrap(agent, store, false);
}

struct item_call {
    struct background_call call;
    tl_peer *store;
    const char *name; /* NULL with a descriptor */
    int fd;
    unsigned flags;
    long long size;
    tl_region_info info;
};

static tl_status run_register(struct background_call *call)
{
    struct item_call *item = (struct item_call *)call;
    tl_region_info *info = &item->info;
    return item->name ? tl_store_register(item->store, item->name, item->flags, item->size, info,
                                          sizeof *info)
                      : tl_store_register_fd(item->store, item->fd, item->size, info, sizeof *info);
}

static tl_status run_deregister(struct background_call *call)
{
    const struct item_call *item = (struct item_call *)call;
    return item->info.id ? tl_store_deregister(item->store, item->info.id)
                         : tl_peer_remove(item->store);
}

static void undo_register(struct background_call *call)
{
    run_deregister(call);
}

/* The item's fields go into the caller's list, as in registration.c. */
PyObject *store_register(PyObject *self, PyObject *args)
{
    struct item_call *item = call_new(sizeof *item, run_register, undo_register);
    if (!item)
        return NULL;
    item->store = HANDLE(self)->as_peer;
    PyObject *made;
    bool is_fd = PyTuple_Size(args) && PyLong_Check(PyTuple_GetItem(args, 0));
    if (!PyArg_ParseTuple(args, is_fd ? "iILO!" : "yILO!",
                          is_fd ? (void *)&item->fd : (void *)&item->name, &item->flags,
                          &item->size, &PyList_Type, &made)) {
        free(item);
        return NULL;
    }
    if (!background_call_make(&item->call, self, args))
        return NULL;
    PyObject *fields = region_tuple(&item->info);
    bool ok = fields && !PyList_Append(made, fields);
    Py_XDECREF(fields);
    if (!ok)
        RUN_WITHOUT_GIL(undo_register(&item->call));
    free(item);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* The id 0 stands for every item, and closes the store. */
PyObject *store_deregister(PyObject *self, PyObject *args)
{
    unsigned long long id;
    struct item_call *item;
    if (!PyArg_ParseTuple(args, "K", &id) || !(item = call_new(sizeof *item, run_deregister, NULL)))
        return NULL;
    item->store = HANDLE(self)->as_peer;
    item->info.id = id;
    if (!background_call_make(&item->call, self, args))
        return NULL;
    free(item);
    Py_RETURN_NONE;
}

struct query {
    struct background_call call;
    tl_peer *store;
    size_t count;
    const char **names; /* follow the sizes */
    int64_t sizes[];
};

static tl_status run_query(struct background_call *call)
{
    struct query *query = (struct query *)call;
    tl_status status;
    size_t done = 0;
    do {
        size_t count = Py_MIN(query->count - done, NAMES_AT_ONCE);
        status = tl_store_query(query->store, query->names + done, count, query->sizes + done);
        done += count;
    } while (!status && done < query->count && !call->is_abandoned);
    return status;
}

PyObject *store_query(PyObject *self, PyObject *objects)
{
    Py_ssize_t count = PyTuple_Size(objects);
    size_t size = sizeof(struct query) + (size_t)count * (sizeof(int64_t) + sizeof(char *));
    struct query *query = count < 0 ? NULL : call_new(size, run_query, NULL);
    if (!query)
        return NULL;
    query->store = HANDLE(self)->as_peer;
    query->count = (size_t)count;
    query->names = (const char **)(query->sizes + count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(objects, i), "y", &query->names[i])) {
            free(query);
            return NULL;
        }
    }
    if (!background_call_make(&query->call, self, objects))
        return NULL;
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        int64_t found = query->sizes[i];
        PyObject *entry = found < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(found);
        if (!entry || PyList_SetItem(list, i, entry))
            Py_CLEAR(list);
    }
    free(query);
    return list;
}
