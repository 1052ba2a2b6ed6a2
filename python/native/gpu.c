/* GPUs for Python: the runtime, and the base of towline.View. */
#include "native.h"

PyObject *gpu_describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tl_gpu_info info;
    tl_status status = WITHOUT_GIL(tl_gpu_describe(&info, sizeof info));
    return status ? raise_status(status)
                  : Py_BuildValue("s(ii)iN", info.runtime, info.major, info.minor, info.count,
                                  text_from(info.explanation));
}

/* Replaces each part with its Blocks, which keeps the layout alive. */
static bool replace_with_blocks(PyObject *parts)
{
    for (Py_ssize_t i = 0; i < PyList_Size(parts); i++) {
        PyObject *part = PyList_GetItem(parts, i);
        if (part != Py_None && (!(part = blocks_from(part)) || PyList_SetItem(parts, i, part)))
            return false;
    }
    return true;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent, *iterable;
    int gpu;
    if (!PyArg_ParseTuple(args, "O!Oi", agent_type, &agent, &iterable, &gpu))
        return NULL;
    static const struct limit elements = {TL_MAX_VIEW_ELEMENTS, "a view", "elements"};
    PyObject *parts = list_within(iterable, &elements);
    tl_layout **layouts = parts && replace_with_blocks(parts) ? blocks_layouts(parts) : NULL;
    size_t count = layouts ? (size_t)PyList_Size(parts) : 0;
    PyObject *self = layouts ? handle_new(type, agent) : NULL;
    if (self && !succeeded(WITHOUT_GIL(tl_view_create(HANDLE(agent)->as_agent, gpu, layouts, count,
                                                      &HANDLE(self)->as_view))))
        Py_CLEAR(self);
    PyMem_Free(layouts);
    Py_XDECREF(parts);
    return self;
}

static PyObject *release(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_view *view;
    Py_BEGIN_CRITICAL_SECTION(self);
    view = HANDLE(self)->as_view;
    HANDLE(self)->as_view = NULL;
    Py_END_CRITICAL_SECTION();
    RUN_WITHOUT_GIL(tl_view_release(view));
    Py_RETURN_NONE;
}

DEFINE_DEALLOC(tl_view_release)

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_view_info info;
    tl_status status;
    Py_BEGIN_CRITICAL_SECTION(self);
    status = tl_view_describe(HANDLE(self)->as_view, &info, sizeof info);
    Py_END_CRITICAL_SECTION();
    if (status)
        return raise_as(TL_ERR_CLOSED, "the view has been released");
    typedef unsigned long long number;
    return Py_BuildValue("KKKN", (number)(uintptr_t)info.handle, (number)info.elements,
                         (number)info.proxied, text_from(info.explanation));
}

static PyMethodDef methods[] = {
    {"release", release, METH_NOARGS}, {"describe", describe, METH_NOARGS}, {0}};

DEFINE_HANDLE_TYPE(view, "towline._native.View", struct handle, 0, {Py_tp_new, create});
