/* The handle behind towline.Directory. */
#include "native.h"

#include <towline/directory.h>

static tl_directory *directory_of(PyObject *self)
{
    return HANDLE(self)->any;
}

PyObject *directory_open(PyObject *agent, PyObject *pairs)
{
    struct option_list options;
    PyObject *self = parse_options(pairs, &options) ? handle_new(directory_type, agent) : NULL;
    if (!self)
        return NULL;
    wait_until_unlocked(agent);
    tl_directory *directory;
    tl_status status =
        tl_directory_open(HANDLE(agent)->as_agent, options.at, options.count, &directory);
    if (status) {
        raise_status(status);
        Py_CLEAR(self);
    } else {
        HANDLE(self)->any = directory;
    }
    return self;
}

static void dealloc(PyObject *self)
{
    HANDLE_DEALLOCATE(self, tl_directory_release(directory_of(self)));
}

static PyObject *close_directory(PyObject *self, PyObject *unused)
{
    (void)unused;
    RUN_WITHOUT_GIL(tl_directory_close(directory_of(self)));
    Py_RETURN_NONE;
}

/* The regions are None, or an array that holds their ids as uint64 values. */
static PyObject *publish(PyObject *self, PyObject *args)
{
    const char *label;
    PyObject *ids, *seconds;
    Py_buffer view = {0};
    if (!PyArg_ParseTuple(args, "zOO", &label, &ids, &seconds) ||
        (ids != Py_None && PyObject_GetBuffer(ids, &view, PyBUF_SIMPLE)))
        return NULL;
    size_t count = (size_t)view.len / sizeof(tl_region_id);
    struct waiting waiting;
    bool ok = begin_waiting(&waiting, seconds);
    if (ok) {
        tl_status status = ids == Py_None
                               ? tl_directory_publish(directory_of(self), &waiting.patience)
                               : tl_directory_publish_partial(directory_of(self), label, view.buf,
                                                              count, &waiting.patience);
        ok = end_waiting(&waiting, status);
    }
    PyBuffer_Release(&view);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *withdraw(PyObject *self, PyObject *args)
{
    const char *label;
    PyObject *seconds;
    struct waiting waiting;
    if (!PyArg_ParseTuple(args, "zO", &label, &seconds) || !begin_waiting(&waiting, seconds))
        return NULL;
    tl_status status = tl_directory_withdraw(directory_of(self), label, &waiting.patience);
    return end_waiting(&waiting, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *fetch(PyObject *self, PyObject *args)
{
    const char *name, *label;
    PyObject *seconds;
    struct waiting waiting;
    int also_watches;
    if (!PyArg_ParseTuple(args, "szOp", &name, &label, &seconds, &also_watches) ||
        !begin_waiting(&waiting, seconds))
        return NULL;
    tl_peer *peer;
    tl_status status = (also_watches ? tl_directory_watch : tl_directory_fetch)(
        directory_of(self), name, label, &waiting.patience, &peer);
    return end_waiting(&waiting, status) ? peer_wrap(HANDLE(self)->agent, peer, false) : NULL;
}

static PyObject *watch(PyObject *self, PyObject *args)
{
    const char *name, *label;
    PyObject *seconds;
    struct waiting waiting;
    if (!PyArg_ParseTuple(args, "szO", &name, &label, &seconds) ||
        !begin_waiting(&waiting, seconds))
        return NULL;
    tl_status status = tl_directory_watch(directory_of(self), name, label, &waiting.patience, NULL);
    return end_waiting(&waiting, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *unwatch(PyObject *self, PyObject *args)
{
    const char *name, *label;
    if (!PyArg_ParseTuple(args, "sz", &name, &label))
        return NULL;
    tl_status status;
    WITHOUT_GIL(status, tl_directory_unwatch(directory_of(self), name, label));
    return none_or_raise(status);
}

struct taking {
    tl_directory *directory;
    tl_directory_change change;
};

static tl_status attempt_take(void *argument, int64_t timeout)
{
    struct taking *taking = argument;
    return tl_directory_next_change(taking->directory, timeout, &taking->change,
                                    sizeof taking->change);
}

static PyObject *next_change(PyObject *self, PyObject *seconds)
{
    struct taking taking = {directory_of(self)};
    int64_t timeout;
    tl_status status;
    if (!parse_timeout(seconds, &timeout) ||
        !wait_interruptibly(attempt_take, &taking, timeout, &status))
        return NULL;
    if (status)
        return status == TL_PENDING ? Py_NewRef(Py_None) : raise_status(status);
    return Py_BuildValue("NNN", text_from(taking.change.name), text_from(taking.change.label),
                         PyBool_FromLong(taking.change.is_present));
}

static PyMethodDef methods[] = {
    {"close", close_directory, METH_NOARGS}, {"publish", publish, METH_VARARGS},
    {"withdraw", withdraw, METH_VARARGS},    {"fetch", fetch, METH_VARARGS},
    {"watch", watch, METH_VARARGS},          {"unwatch", unwatch, METH_VARARGS},
    {"next_change", next_change, METH_O},    {0}};

PyType_Spec directory_spec = {
    .name = "towline._native.Directory",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, dealloc},
                             {Py_tp_traverse, handle_traverse},
                             {Py_tp_methods, methods},
                             {0}},
};
