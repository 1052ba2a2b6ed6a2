/* The handle behind towline.Directory. */
#include "native.h"

static tl_directory *directory_of(PyObject *self)
{
    return HANDLE(self)->as_directory;
}

PyObject *directory_open(PyObject *agent, PyObject *pairs)
{
    struct option_list options;
    PyObject *self = parse_options(pairs, &options) ? handle_new(directory_type, agent) : NULL;
    if (!self)
        return NULL;
    wait_until_unlocked(agent);
    return object_or_raise(self, tl_directory_open(HANDLE(agent)->as_agent, options.at,
                                                   options.count, &HANDLE(self)->as_directory));
}

DEFINE_DEALLOC(tl_directory_release)

static PyObject *close_directory(PyObject *self, PyObject *Py_UNUSED(unused))
{
    RUN_WITHOUT_GIL(tl_directory_close(directory_of(self)));
    Py_RETURN_NONE;
}

static PyObject *publish(PyObject *self, PyObject *args)
{
    const char *label;
    struct region_ids regions;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "zO&O&", &label, parse_region_ids, &regions, parse_patience,
                          &patience))
        return NULL;
    tl_directory *directory = directory_of(self);
    return none_or_raise(WITHOUT_GIL(
        regions.ids
            ? tl_directory_publish_partial(directory, label, regions.ids, regions.count, &patience)
            : tl_directory_publish(directory, &patience)));
}

static PyObject *withdraw(PyObject *self, PyObject *args)
{
    const char *label;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "zO&", &label, parse_patience, &patience))
        return NULL;
    return none_or_raise(WITHOUT_GIL(tl_directory_withdraw(directory_of(self), label, &patience)));
}

/* Gives the peer if it `waits` for the entry, and otherwise None. */
static PyObject *look_up(PyObject *self, PyObject *args)
{
    const char *name, *label;
    tl_patience patience;
    int waits, watches;
    if (!PyArg_ParseTuple(args, "szO&pp", &name, &label, parse_patience, &patience, &waits,
                          &watches))
        return NULL;
    tl_peer *peer = NULL;
    tl_status status = WITHOUT_GIL((watches ? tl_directory_watch : tl_directory_fetch)(
        directory_of(self), name, label, &patience, waits ? &peer : NULL));
    return status || !waits ? none_or_raise(status) : peer_wrap(HANDLE(self)->agent, peer);
}

static PyObject *unwatch(PyObject *self, PyObject *args)
{
    const char *name, *label;
    if (!PyArg_ParseTuple(args, "sz", &name, &label))
        return NULL;
    return none_or_raise(WITHOUT_GIL(tl_directory_unwatch(directory_of(self), name, label)));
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

static PyMethodDef methods[] = {{"close", close_directory, METH_NOARGS},
                                {"publish", publish, METH_VARARGS},
                                {"withdraw", withdraw, METH_VARARGS},
                                {"look_up", look_up, METH_VARARGS},
                                {"unwatch", unwatch, METH_VARARGS},
                                {"next_change", next_change, METH_O},
                                {0}};

DEFINE_HANDLE_TYPE(directory, "towline._native.Directory", struct handle, NO_CONSTRUCTOR);
