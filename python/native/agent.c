/* The base class of towline.Agent. */
#include "background.h"

static tl_agent *agent_of(PyObject *self)
{
    return HANDLE(self)->as_agent;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *self = PyType_GenericNew(type, args, keywords);
    if (self && !((AGENT(self)->kept = PyDict_New()) && (AGENT(self)->references = PyDict_New())))
        Py_CLEAR(self);
    return self;
}

static PyObject *close_if_dying(PyObject *address, PyObject *Py_UNUSED(reference))
{
    PyObject *self = PyLong_AsVoidPtr(address);
    PyObject *alive = PyObject_CallNoArgs(AGENT(self)->own_reference);
    if (alive == Py_None)
        RUN_WITHOUT_GIL(tl_agent_close(agent_of(self)));
    return alive;
}

/* The collector finalises a cycle in no set order, and a registered object may free its memory in
 * __del__ or through weakref.finalize(). Callbacks of weak references run before any __del__, and
 * an object's newest runs first. They run only if the reference itself seems alive, which is why
 * traverse() hides the agent's. */
bool agent_watch_finalisers(PyObject *self)
{
    static PyMethodDef definition = {"close", close_if_dying, METH_O};
    struct agent *agent = AGENT(self);
    PyObject *address = PyLong_FromVoidPtr(self);
    agent->on_death = address ? PyCFunction_New(&definition, address) : NULL;
    agent->own_reference = agent->on_death ? PyWeakref_NewRef(self, agent->on_death) : NULL;
    Py_XDECREF(address);
    return agent->own_reference;
}

static PyObject *open_agent(PyObject *self, PyObject *args)
{
    const char *name;
    struct option_list options;
    if (!PyArg_ParseTuple(args, "sO&", &name, parse_options, &options))
        return NULL;
    if (agent_of(self))
        return raise_as(TL_ERR_INVALID, "the agent is open already");
    if (!AGENT(self)->on_death && !agent_watch_finalisers(self))
        return NULL;
    /* With the GIL, which keeps os.environ still while the options are read. No other caller can
     * hold the lock of an agent that is only now being made. */
    return none_or_raise(tl_agent_create(name, options.at, options.count, &HANDLE(self)->as_agent));
}

static bool is_busy(PyObject *self)
{
    tl_agent_info info;
    return AGENT(self)->is_closing ||
           (!WITHOUT_GIL(tl_agent_describe(agent_of(self), &info, sizeof info)) &&
            info.live_transfers);
}

bool agent_may_hang(PyObject *self)
{
    return AGENT(self)->has_files && is_busy(self);
}

static tl_status run_close(void *agent, tl_region_id Py_UNUSED(none))
{
    tl_agent_close(agent);
    return TL_OK;
}

/* Closing waits for dropped transfers for as long as they make progress, and closes files. After an
 * interrupt the agent keeps its memory, until a later close has seen the end. */
static PyObject *close_agent(PyObject *self, PyObject *Py_UNUSED(unused))
{
    struct agent *agent = AGENT(self);
    bool is_quick = !agent->has_files && !is_busy(self);
    agent->is_closing = true;
    if (background_run_on(self, run_close, 0, is_quick))
        return NULL;
    agent->is_closing = agent->has_files = false;
    if (!is_quick)
        background_tidy();
    PyDict_Clear(agent->references);
    PyDict_Clear(agent->kept);
    Py_RETURN_NONE;
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(AGENT(self)->kept);
    return handle_traverse(self, visit, arg);
}

void agent_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(AGENT(self)->references);
    inbox_free(self);
    RUN_WITHOUT_GIL(tl_agent_release(agent_of(self)));
    Py_XDECREF(AGENT(self)->own_reference);
    Py_XDECREF(AGENT(self)->on_death);
    Py_XDECREF(AGENT(self)->kept);
    handle_free(self);
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_agent_info info;
    tl_status status = WITHOUT_GIL(tl_agent_describe(agent_of(self), &info, sizeof info));
    if (status)
        return raise_status(status);
    typedef unsigned long long count;
    return Py_BuildValue("{sKsKsKsKsKsK}", "regions", (count)info.regions, "peers",
                         (count)info.peers, "live_transfers", (count)info.live_transfers,
                         "notifications_waiting", (count)info.notifications_waiting,
                         "notifications_dropped", (count)info.notifications_dropped,
                         "notifications_unconfirmed", (count)info.notifications_unconfirmed);
}

static PyObject *export_metadata(PyObject *self, PyObject *ids)
{
    struct region_ids regions;
    if (!parse_region_ids(ids, &regions))
        return NULL;
    void *bytes = NULL;
    size_t size;
    tl_status status =
        WITHOUT_GIL(regions.ids ? tl_metadata_export_partial(agent_of(self), regions.ids,
                                                             regions.count, &bytes, &size)
                                : tl_metadata_export(agent_of(self), &bytes, &size));
    PyObject *metadata =
        status ? raise_status(status) : PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
    free(bytes);
    return metadata;
}

static PyObject *add_peer(PyObject *self, PyObject *metadata)
{
    Py_buffer view;
    if (PyObject_GetBuffer(metadata, &view, PyBUF_SIMPLE))
        return NULL;
    tl_peer *peer;
    tl_status status = WITHOUT_GIL(tl_peer_add(agent_of(self), view.buf, (size_t)view.len, &peer));
    PyObject *owner = status ? raise_status(status) : peer_wrap(self, peer);
    PyBuffer_Release(&view);
    return owner;
}

static PyObject *find_peer(PyObject *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    tl_peer *peer;
    tl_status status = WITHOUT_GIL(tl_peer_find(agent_of(self), name, &peer));
    return status ? raise_status(status) : peer_wrap(self, peer);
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
    {"lease", METHOD(lease_create), FAST_WITH_KEYWORDS,
     "lease($self, blocks, duration, mode='r', uses=None)\n--\n\nLet the holders of a ticket read "
     "('r'), write ('w') or do both ('rw') to this agent's blocks.\n\nThe lease ends after "
     "`duration` seconds, after `uses` transfers, or when it is revoked or dropped."},
    {"fileno", inbox_descriptor, METH_NOARGS,
     "fileno($self)\n--\n\nA descriptor for select(), readable while notifications wait."},
    {"_open", open_agent, METH_VARARGS},
    {"_close", close_agent, METH_NOARGS},
    {"_as_owner", peer_wrap_self, METH_NOARGS},
    {"_describe", describe, METH_NOARGS},
    {"_register", registration_add, METH_VARARGS},
    {"_register_many", registration_add_many, METH_VARARGS},
    {"_undo_registration", registration_undo, METH_O},
    {"_deregister", registration_remove, METH_O},
    {"_take_notifications", METHOD(inbox_take_into), METH_FASTCALL},
    {"_put_back", inbox_put_back, METH_O},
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

static PyMemberDef members[] = {{"_kept", T_OBJECT, offsetof(struct agent, kept), READONLY}, {0}};

DEFINE_TYPE(agent, "towline._native.Agent", struct agent, Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
            {Py_tp_new, create}, {Py_tp_dealloc, agent_dealloc}, {Py_tp_traverse, traverse},
            {Py_tp_methods, methods}, {Py_tp_members, members});
