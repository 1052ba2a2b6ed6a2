/* The base class of towline.Agent. */
#include "native.h"

#define TAKE_BATCH 64
#define MOST_TAKEN 65536 /* so that a sender as fast as the reader cannot keep it here */

static tl_agent *agent_of(PyObject *self)
{
    return HANDLE(self)->as_agent;
}

static PyObject *open_agent(PyObject *self, PyObject *args)
{
    const char *name;
    struct option_list options;
    if (!PyArg_ParseTuple(args, "sO&", &name, parse_options, &options))
        return NULL;
    if (agent_of(self))
        return raise_as(TL_ERR_INVALID, "the agent is open already");
    /* With the GIL, which keeps os.environ still while the options are read. */
    return none_or_raise(tl_agent_create(name, options.at, options.count, &HANDLE(self)->as_agent));
}

static PyObject *close_agent(PyObject *self, PyObject *unused)
{
    (void)unused;
    PyThreadState *saved = PyEval_SaveThread();
    tl_agent_close(agent_of(self));
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static void dealloc(PyObject *self)
{
    tl_agent_release(agent_of(self));
    handle_free(self);
}

static PyObject *as_owner(PyObject *self, PyObject *unused)
{
    (void)unused;
    return peer_wrap(self, tl_agent_self(agent_of(self)), true);
}

static PyObject *describe(PyObject *self, PyObject *unused)
{
    (void)unused;
    tl_agent_info info;
    tl_status status = tl_agent_describe(agent_of(self), &info, sizeof info);
    if (status)
        return raise_status(status);
    typedef unsigned long long count;
    return Py_BuildValue("{sKsKsKsKsKsK}", "regions", (count)info.regions, "peers",
                         (count)info.peers, "live_transfers", (count)info.live_transfers,
                         "notifications_waiting", (count)info.notifications_waiting,
                         "notifications_dropped", (count)info.notifications_dropped,
                         "notifications_unconfirmed", (count)info.notifications_unconfirmed);
}

static PyObject *register_memory(PyObject *self, PyObject *args)
{
    unsigned long long address, size;
    unsigned flags;
    const char *name;
    if (!PyArg_ParseTuple(args, "KKIz", &address, &size, &flags, &name))
        return NULL;
    tl_region_id id;
    tl_status status;
    WITHOUT_GIL(status,
                tl_register(agent_of(self), (void *)(uintptr_t)address, size, flags, name, &id));
    return status ? raise_status(status) : PyLong_FromUnsignedLongLong(id);
}

/* Gives uint64 values: all the addresses, then the sizes, then the ids. */
static PyObject *register_columns(PyObject *self, const struct integers columns[2], Py_ssize_t rows,
                                  uint32_t flags)
{
    uint64_t *table = PyMem_Calloc(3 * (size_t)rows, sizeof *table);
    if (!table)
        return PyErr_NoMemory();
    for (Py_ssize_t at = 0; at < 2 * rows; at++) {
        const struct integers *column = &columns[at >= rows];
        memcpy(&table[at], column->first + (at - (at >= rows) * rows) * column->step,
               sizeof *table);
    }
    tl_status status;
    WITHOUT_GIL(status, tl_register_many(agent_of(self), table, table + rows, (size_t)rows, flags,
                                         table + 2 * rows));
    PyObject *result =
        status ? raise_status(status)
               : PyBytes_FromStringAndSize((char *)table, 3 * rows * (Py_ssize_t)sizeof *table);
    PyMem_Free(table);
    return result;
}

static PyObject *register_many(PyObject *self, PyObject *args)
{
    PyObject *addresses, *sizes, *result = NULL;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "OOI", &addresses, &sizes, &flags))
        return NULL;
    struct integers columns[2] = {0};
    Py_ssize_t rows = -1;
    if (integers_column(addresses, &columns[0], &rows) &&
        integers_column(sizes, &columns[1], &rows))
        result = register_columns(self, columns, rows < 0 ? 1 : rows, flags);
    integers_release(&columns[0]);
    integers_release(&columns[1]);
    return result;
}

static PyObject *deregister_memory(PyObject *self, PyObject *args)
{
    unsigned long long id;
    if (!PyArg_ParseTuple(args, "K", &id))
        return NULL;
    tl_status status;
    WITHOUT_GIL(status, tl_deregister(agent_of(self), id));
    return none_or_raise(status);
}

/* `ids` is None, or holds them as uint64 values. */
static PyObject *export_metadata(PyObject *self, PyObject *ids)
{
    Py_buffer view = {0};
    if (ids != Py_None && PyObject_GetBuffer(ids, &view, PyBUF_SIMPLE))
        return NULL;
    void *bytes = NULL;
    size_t size, count = (size_t)view.len / sizeof(tl_region_id);
    tl_status status;
    WITHOUT_GIL(status, ids == Py_None ? tl_metadata_export(agent_of(self), &bytes, &size)
                                       : tl_metadata_export_partial(agent_of(self), view.buf, count,
                                                                    &bytes, &size));
    PyObject *metadata =
        status ? raise_status(status) : PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
    PyBuffer_Release(&view);
    free(bytes);
    return metadata;
}

static PyObject *add_peer(PyObject *self, PyObject *metadata)
{
    Py_buffer view;
    if (PyObject_GetBuffer(metadata, &view, PyBUF_SIMPLE))
        return NULL;
    tl_peer *peer;
    tl_status status;
    WITHOUT_GIL(status, tl_peer_add(agent_of(self), view.buf, (size_t)view.len, &peer));
    PyObject *owner = status ? raise_status(status) : peer_wrap(self, peer, false);
    PyBuffer_Release(&view);
    return owner;
}

static PyObject *find_peer(PyObject *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    tl_peer *peer;
    tl_status status = tl_peer_find(agent_of(self), name, &peer);
    return status ? raise_status(status) : peer_wrap(self, peer, false);
}

/* ---- Notifications ---- */

struct batch {
    tl_agent *agent;
    tl_notification *taken[TAKE_BATCH];
    size_t count;
};

static tl_status take_batch(void *argument)
{
    struct batch *batch = argument;
    return tl_notification_take(batch->agent, 0, batch->taken, TAKE_BATCH, &batch->count);
}

static tl_status attempt_wait(void *argument, int64_t timeout)
{
    struct batch *batch = argument;
    return tl_notification_take(batch->agent, timeout, NULL, 0, &batch->count);
}

static bool append_notification(PyObject *list, const tl_notification *notification)
{
    PyObject *entry = PyStructSequence_New(notification_type);
    if (!entry)
        return false;
    PyStructSequence_SetItem(entry, 0, text_from(notification->sender));
    PyStructSequence_SetItem(
        entry, 1, PyBytes_FromStringAndSize(notification->message, (Py_ssize_t)notification->size));
    bool ok = !PyErr_Occurred() && PyList_Append(list, entry) == 0;
    Py_DECREF(entry);
    return ok;
}

static PyObject *notifications(PyObject *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords)
{
    static const char *const names[] = {"timeout", NULL};
    PyObject *seconds = NULL;
    int64_t timeout = 0;
    struct batch batch;
    batch.agent = agent_of(self);
    tl_status status;
    if (!parse_arguments(args, count, keywords, names, 0, &seconds) ||
        (seconds && !parse_timeout(seconds, &timeout)) ||
        !wait_interruptibly(attempt_wait, take_batch, &batch, timeout, &status))
        return NULL;
    if (status < 0)
        return raise_status(status);
    PyObject *list = PyList_New(0);
    while (status == TL_OK) {
        for (size_t i = 0; i < batch.count; i++) {
            if (list && !append_notification(list, batch.taken[i]))
                Py_CLEAR(list);
            tl_notification_release(batch.taken[i]);
        }
        bool may_be_more = list && batch.count == TAKE_BATCH && PyList_Size(list) < MOST_TAKEN;
        status = may_be_more ? take_batch(&batch) : TL_PENDING;
    }
    return list;
}

static PyObject *notification_fd(PyObject *self, PyObject *unused)
{
    (void)unused;
    int fd;
    tl_status status = tl_notification_fd(agent_of(self), &fd);
    return status ? raise_status(status) : PyLong_FromLong(fd);
}

#define SIGNATURE "($self, source, into, notify=None, deadline=None, after=...)\n--\n\n"

static PyMethodDef methods[] = {
    {"read", METHOD(posting_read), FAST_WITH_KEYWORDS,
     "read" SIGNATURE "Start pulling a peer's blocks into this agent's.\n\n"
     "The peer gets `notify` once all the data has landed. The transfer fails after `deadline` "
     "seconds. With GPU memory on this side, it starts once the work now in the current stream has "
     "ended; `after` names another stream, or is None to start at once.\n\n"
     "Two lists make a group: its parts end as one transfer, with one `notify` for each peer."},
    {"write", METHOD(posting_write), FAST_WITH_KEYWORDS,
     "write" SIGNATURE "Start pushing this agent's blocks into a peer's. See read()."},
    {"copy", METHOD(posting_copy), FAST_WITH_KEYWORDS,
     "copy" SIGNATURE "Start copying between this agent's own blocks. See read()."},
    {"prepare", METHOD(posting_prepare), FAST_WITH_KEYWORDS,
     "prepare($self, source, into, notify=None, deadline=None)\n--\n\n"
     "Make a read, write or copy, to start with Transfer.post()."},
    {"lease", METHOD(lease_grant), FAST_WITH_KEYWORDS,
     "lease($self, blocks, duration, mode='r', uses=None)\n--\n\nLet the holders of a ticket read "
     "('r'), write ('w') or do both ('rw') to this agent's blocks.\n\nThe lease ends after "
     "`duration` seconds, after `uses` transfers, or when it is revoked or dropped."},
    {"notifications", METHOD(notifications), FAST_WITH_KEYWORDS,
     "notifications($self, timeout=0)\n--\n\nTake the notifications that have arrived, oldest "
     "first.\n\nWaits up to `timeout` seconds for the first; None waits for ever."},
    {"fileno", notification_fd, METH_NOARGS,
     "fileno($self)\n--\n\nA descriptor for select(), readable while notifications wait."},
    {"_open", open_agent, METH_VARARGS},
    {"_close", close_agent, METH_NOARGS},
    {"_as_owner", as_owner, METH_NOARGS},
    {"_describe", describe, METH_NOARGS},
    {"_register", register_memory, METH_VARARGS},
    {"_register_many", register_many, METH_VARARGS},
    {"_deregister", deregister_memory, METH_VARARGS},
    {"_export_metadata", export_metadata, METH_O},
    {"_add_peer", add_peer, METH_O},
    {"_open_store", store_open, METH_VARARGS},
    {"_find_peer", find_peer, METH_VARARGS},
    {"_listen", discovery_listen, METH_VARARGS},
    {"_fetch", discovery_fetch, METH_VARARGS},
    {"_announce", discovery_announce, METH_VARARGS},
    {"_withdraw", discovery_withdraw, METH_VARARGS},
    {"_open_directory", directory_open, METH_O},
    {"_list_traffic", metrics_list_traffic, METH_NOARGS},
    {"_list_fallbacks", metrics_list_fallbacks, METH_NOARGS},
    {"_metrics_text", metrics_as_text, METH_VARARGS},
    {"_serve_metrics", metrics_serve, METH_VARARGS},
    {"_metrics_port", metrics_served_port, METH_NOARGS},
    {0}};

PyType_Spec agent_spec = {
    .name = "towline._native.Agent",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                             {Py_tp_dealloc, dealloc},
                             {Py_tp_traverse, handle_traverse},
                             {Py_tp_methods, methods},
                             {0}},
};
