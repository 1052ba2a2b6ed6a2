/* The base class of the nixl package's engine: the core's calls that are not on the data path. */
#include "nixl.h"

#include "platform/error.h"

/* The handle borrows the core's engine, which the core may have started or replaced. */
static bool follow_engine(PyObject *self)
{
    tl_agent *engine;
    PyObject *none = nixl_none_or_raise(nx_agent_engine(CORE(self), &engine));
    if (none && engine != HANDLE(self)->as_agent)
        HANDLE(self)->as_agent = engine;
    Py_XDECREF(none);
    return none;
}

bool nixl_agent_start(PyObject *self)
{
    if (!CORE(self))
        return raise_as(TL_ERR_INVALID, "the agent has not been created");
    return HANDLE(self)->as_agent || follow_engine(self);
}

static PyObject *start(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return nixl_agent_start(self) ? Py_NewRef(self) : NULL;
}

static PyObject *create(PyObject *self, PyObject *args)
{
    const char *name;
    int listens, captures;
    PyObject *seconds;
    nx_config config = {0};
    if (!PyArg_ParseTuple(args, "spipO", &name, &listens, &config.port, &captures, &seconds) ||
        !parse_timeout(seconds, &config.etcd_timeout))
        return NULL;
    if (CORE(self))
        return raise_as(TL_ERR_INVALID, "the agent has been created already");
    config.listens = listens;
    config.captures_telemetry = captures;
    if (!agent_watch_finalisers(self) ||
        !nixl_succeeded(nx_agent_create(name, &config, &CORE(self))) ||
        (listens && !follow_engine(self)))
        return NULL;
    return listens ? PyLong_FromLong(nx_agent_port(CORE(self))) : Py_NewRef(Py_None);
}

static void dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    inbox_free(self);
    HANDLE(self)->as_agent = NULL;
    RUN_WITHOUT_GIL(nx_agent_release(CORE(self)));
    agent_dealloc(self);
}

/* ---- Calls that may hang on a disk ---- */

struct core_call {
    struct background_call call;
    nx_status (*function)(struct core_call *call);
    nx_status status;
    tl_status cause;
    union {
        struct {
            const char *name;
            tl_option *parameters;
            size_t parameter_count;
            const nx_backend *backend;
        };
        struct {
            nx_descs descs;
            struct backend_list backends;
            nx_item *items;
        };
    };
};

_Static_assert(sizeof(struct core_call) <= MAX_CALL_SIZE, "the largest call must fit");

/* The core's error belongs to the thread that made the call, so it travels as the library's. */
static tl_status run_call(struct background_call *head)
{
    struct core_call *call = (struct core_call *)head;
    if (!(call->status = call->function(call)))
        return TL_OK;
    call->cause = nx_last_cause();
    return FAIL(TL_ERR_INVALID, "%s", nx_last_error());
}

static bool run_in_background(struct core_call *call)
{
    call->call.run = run_call;
    if (background_run(&call->call, sizeof *call) == TL_PENDING)
        return false;
    if (call->status)
        nx_set_last_error(call->cause, tl_last_error());
    PyObject *none = nixl_none_or_raise(call->status);
    Py_XDECREF(none);
    return none;
}

static nx_status run_create_backend(struct core_call *call)
{
    return nx_backend_create(CORE(call->call.self), call->name, call->parameters,
                             call->parameter_count, &call->backend);
}

/* Gives what owns the call's parameters. */
static PyObject *read_parameters(PyObject *args, struct core_call *call)
{
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "sO!", &call->name, &PyTuple_Type, &pairs))
        return NULL;
    Py_ssize_t count = PyTuple_Size(pairs);
    PyObject *room = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(tl_option));
    tl_option *each = call->parameters = room ? (tl_option *)PyByteArray_AsString(room) : NULL;
    call->parameter_count = (size_t)count;
    for (Py_ssize_t i = 0; room && i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "ss", &each[i].name, &each[i].value))
            Py_CLEAR(room);
    }
    return Py_BuildValue("ON", args, room);
}

static PyObject *open_backend(PyObject *self, struct core_call call)
{
    const nx_plugin *plugin;
    if (!nixl_succeeded(nx_plugin_find(call.name, &plugin)))
        return NULL;
    /* A network backend may start the engine, which takes the calling thread's cores. */
    bool is_storage = plugin->memory_count > 2;
    if ((is_storage || !CORE(self)) && !nixl_agent_start(self))
        return NULL;
    call.call.is_quick = !is_storage;
    call.call.starts_threads = true;
    if (plugin->memory[2] == NX_FILE)
        AGENT(self)->has_files = true;
    if (HANDLE(self)->as_agent)
        wait_until_unlocked(self);
    if (run_in_background(&call))
        return follow_engine(self) ? PyLong_FromVoidPtr((void *)call.backend) : NULL;
    if (!nx_agent_has_engine(CORE(self))) /* it was closed for one that then failed to start */
        HANDLE(self)->as_agent = NULL;
    return NULL;
}

static PyObject *create_backend(PyObject *self, PyObject *args)
{
    struct core_call call = {{.self = self, .keeps_gil = true}, run_create_backend};
    if (!(call.call.arguments = read_parameters(args, &call)))
        return NULL;
    PyObject *handle = open_backend(self, call);
    Py_DECREF(call.call.arguments);
    return handle;
}

static nx_status run_register(struct core_call *call)
{
    return nx_register(CORE(call->call.self), &call->descs, BACKENDS(call->backends));
}

static nx_status run_deregister(struct core_call *call)
{
    return nx_deregister(CORE(call->call.self), &call->descs, BACKENDS(call->backends));
}

static void undo_register(struct background_call *call)
{
    run_deregister((struct core_call *)call);
}

/* `outcome` gets an item once the call has had its effect, so that an exception that comes
 * afterwards cannot hide that from the caller. */
static PyObject *change_registry(PyObject *self, PyObject *args, bool adds)
{
    struct held_descs held;
    PyObject *outcome;
    struct core_call call = {{.undo = adds ? undo_register : NULL, .self = self},
                             adds ? run_register : run_deregister};
    if (!nixl_agent_start(self) ||
        !PyArg_ParseTuple(args, "O&O&O!", parse_descs, &held, parse_backends, &call.backends,
                          &PyList_Type, &outcome))
        return NULL;
    call.call.arguments = held.owner;
    call.descs = held.descs;
    call.call.is_quick = held.descs.memory != NX_FILE && (adds || !agent_may_hang(self));
    bool ok = run_in_background(&call) && !PyList_SetItem(outcome, 0, Py_NewRef(Py_True));
    Py_DECREF(held.owner);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *add_descs(PyObject *self, PyObject *args)
{
    return change_registry(self, args, true);
}

static PyObject *remove_descs(PyObject *self, PyObject *args)
{
    return change_registry(self, args, false);
}

static nx_status run_query(struct core_call *call)
{
    return nx_query(CORE(call->call.self), &call->descs, call->backends.at[0], call->items);
}

static PyObject *item_facts(const nx_item *item)
{
    __auto_type facts = item->facts;
    if (!item->exists)
        Py_RETURN_NONE;
    return Py_BuildValue(item->count == 1 ? "{ss}" : "{ssssss}", facts[0].name, facts[0].value,
                         facts[1].name, facts[1].value, facts[2].name, facts[2].value);
}

static PyObject *query(PyObject *self, PyObject *args)
{
    struct held_descs held;
    struct core_call call = {{.self = self}, run_query};
    if (!nixl_agent_start(self) ||
        !PyArg_ParseTuple(args, "O&O&", parse_descs, &held, parse_backends, &call.backends))
        return NULL;
    Py_ssize_t count = (Py_ssize_t)held.descs.count;
    PyObject *room = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(nx_item));
    if (!(call.call.arguments = Py_BuildValue("NN", held.owner, room)))
        return NULL;
    call.descs = held.descs;
    call.items = (nx_item *)PyByteArray_AsString(room);
    PyObject *list = run_in_background(&call) ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *facts = item_facts(&call.items[i]);
        if (!facts || PyList_SetItem(list, i, facts))
            Py_CLEAR(list);
    }
    Py_DECREF(call.call.arguments);
    return list;
}

/* ---- Views, metadata and peers ---- */

static PyObject *create_view(PyObject *self, PyObject *args)
{
    struct held_descs held;
    int gpu;
    const void *handle;
    if (!nixl_agent_start(self) || !PyArg_ParseTuple(args, "O&i", parse_descs, &held, &gpu))
        return NULL;
    PyObject *none = nixl_none_or_raise(
        WITHOUT_GIL(nx_view_create(CORE(self), &held.descs, held.descs.text_of, gpu, &handle)));
    Py_DECREF(held.owner);
    Py_XDECREF(none);
    return none ? PyLong_FromVoidPtr((void *)handle) : NULL;
}

static PyObject *release_view(PyObject *self, PyObject *number)
{
    const void *handle = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred() || !nixl_agent_start(self))
        return NULL;
    RUN_WITHOUT_GIL(nx_view_release(CORE(self), handle));
    return nixl_none_or_raise(NX_SUCCESS);
}

static PyObject *export_metadata(PyObject *self, PyObject *args)
{
    struct held_descs held = {0};
    if (!nixl_agent_start(self) || !PyArg_ParseTuple(args, "|O&", parse_descs, &held))
        return NULL;
    void *bytes = NULL;
    size_t size;
    const nx_descs *only = held.owner ? &held.descs : NULL;
    PyObject *metadata =
        nixl_succeeded(WITHOUT_GIL(nx_metadata_export(CORE(self), only, &bytes, &size)))
            ? PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size)
            : NULL;
    free(bytes);
    Py_XDECREF(held.owner);
    return metadata;
}

static PyObject *load_metadata(PyObject *self, PyObject *metadata)
{
    Py_buffer view;
    char name[TL_MAX_NAME + 1];
    if (!nixl_agent_start(self) || PyObject_GetBuffer(metadata, &view, PyBUF_SIMPLE))
        return NULL;
    nx_status status = WITHOUT_GIL(nx_metadata_load(CORE(self), view.buf, (size_t)view.len, name));
    PyBuffer_Release(&view);
    return nixl_succeeded(status) ? PyBytes_FromString(name) : NULL;
}

static PyObject *remove_peer(PyObject *self, PyObject *args)
{
    const char *name;
    if (!nixl_agent_start(self) || !PyArg_ParseTuple(args, "O&", parse_name, &name))
        return NULL;
    return PyBool_FromLong(!WITHOUT_GIL(nx_peer_remove(CORE(self), name)));
}

static PyObject *check_peer(PyObject *self, PyObject *args)
{
    const char *name;
    struct held_descs held;
    if (!nixl_agent_start(self) ||
        !PyArg_ParseTuple(args, "O&O&", parse_name, &name, parse_descs, &held))
        return NULL;
    nx_status status = WITHOUT_GIL(nx_peer_check(CORE(self), name, &held.descs));
    PyObject *is_known = nixl_succeeded(status) ? PyBool_FromLong(!status) : NULL;
    Py_DECREF(held.owner);
    return is_known;
}

static PyObject *connect_peer(PyObject *self, PyObject *args)
{
    const char *name;
    if (!nixl_agent_start(self) || !PyArg_ParseTuple(args, "O&", parse_name, &name))
        return NULL;
    return nixl_none_or_raise(WITHOUT_GIL(nx_peer_connect(CORE(self), name)));
}

static PyObject *notify(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    const char *name;
    Py_buffer view;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected a name and a message");
    if (!nixl_agent_start(self) || !parse_name(args[0], (void *)&name) ||
        !message_from(args[1], &view))
        return NULL;
    nx_status status =
        WITHOUT_GIL(nx_notify(CORE(self), name, (nx_text){view.buf, (size_t)view.len}));
    PyBuffer_Release(&view);
    return nixl_succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

/* Opening etcd reads os.environ, so that is done with the GIL. */
static bool prepare_place(PyObject *self, const nx_place *place)
{
    if (!nixl_agent_start(self) || place->host[strspn(place->host, " \t\r\n")])
        return !PyErr_Occurred();
    wait_until_unlocked(self);
    return nixl_succeeded(nx_etcd_open(CORE(self)));
}

static PyObject *send_metadata(PyObject *self, PyObject *args)
{
    nx_place place;
    struct held_descs held = {0};
    if (!PyArg_ParseTuple(args, "sis|O&", &place.host, &place.port, &place.label, parse_descs,
                          &held))
        return NULL;
    const nx_descs *only = held.owner ? &held.descs : NULL;
    PyObject *none =
        prepare_place(self, &place)
            ? nixl_none_or_raise(WITHOUT_GIL(nx_metadata_send(CORE(self), only, place)))
            : NULL;
    Py_XDECREF(held.owner);
    return none;
}

static PyObject *withdraw_metadata(PyObject *self, PyObject *args)
{
    nx_place place = {0};
    if (!PyArg_ParseTuple(args, "si", &place.host, &place.port) || !prepare_place(self, &place))
        return NULL;
    return nixl_none_or_raise(WITHOUT_GIL(nx_metadata_withdraw(CORE(self), place)));
}

static PyObject *fetch_metadata(PyObject *self, PyObject *args)
{
    const char *name;
    nx_place place;
    if (!PyArg_ParseTuple(args, "O&sis", parse_name, &name, &place.host, &place.port,
                          &place.label) ||
        !prepare_place(self, &place))
        return NULL;
    return nixl_none_or_raise(WITHOUT_GIL(nx_metadata_fetch(CORE(self), name, place)));
}

static PyObject *flush_metadata(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (CORE(self))
        RUN_WITHOUT_GIL(nx_metadata_flush(CORE(self)));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"_create", create, METH_VARARGS},
                                {"_start", start, METH_NOARGS},
                                {"_create_backend", create_backend, METH_VARARGS},
                                {"_add_descs", add_descs, METH_VARARGS},
                                {"_remove_descs", remove_descs, METH_VARARGS},
                                {"_query", query, METH_VARARGS},
                                {"_create_view", create_view, METH_VARARGS},
                                {"_release_view", release_view, METH_O},
                                {"_prepare_list", nixl_prepare_list, METH_VARARGS},
                                {"_make_request", METHOD(nixl_make_request), METH_FASTCALL},
                                {"_create_request", nixl_create_request, METH_VARARGS},
                                {"_notify", METHOD(notify), METH_FASTCALL},
                                {"_export", export_metadata, METH_VARARGS},
                                {"_load", load_metadata, METH_O},
                                {"_remove_peer", remove_peer, METH_VARARGS},
                                {"_check_peer", check_peer, METH_VARARGS},
                                {"_connect_peer", connect_peer, METH_VARARGS},
                                {"_send_metadata", send_metadata, METH_VARARGS},
                                {"_withdraw_metadata", withdraw_metadata, METH_VARARGS},
                                {"_fetch_metadata", fetch_metadata, METH_VARARGS},
                                {"_flush_metadata", flush_metadata, METH_NOARGS},
                                {0}};

DEFINE_TYPE(nixl_agent, "towline._native.NixlAgent", struct nixl_agent, Py_TPFLAGS_BASETYPE,
            {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods});
