/* GPUs for Python: posting after a stream, the runtime, and the base of towline.View. */
#include "native.h"

bool transfer_posts_plainly(const tl_transfer *transfer, PyObject *after)
{
    return after == Py_None || (!after && tl_transfer_gpu(transfer) < 0);
}

bool transfer_post_after(tl_transfer *transfer, PyObject *after)
{
    int gpu = tl_transfer_gpu(transfer);
    unsigned long long stream;
    PyObject *found =
        call_python("towline._gpu", "find_stream", "Oi", after ? after : Py_None, gpu);
    bool ok = found && PyArg_ParseTuple(found, "iK", &gpu, &stream);
    Py_XDECREF(found);
    return ok &&
           succeeded(WITHOUT_GIL(tl_transfer_post_after(transfer, gpu, (void *)(uintptr_t)stream)));
}

PyObject *gpu_describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tl_gpu_info info;
    tl_status status = WITHOUT_GIL(tl_gpu_describe(&info, sizeof info));
    return status ? raise_status(status)
                  : Py_BuildValue("s(ii)iN", info.runtime, info.major, info.minor, info.count,
                                  text_from(info.explanation));
}

/* Replaces each part with its Blocks, which keeps the layout alive. */
static bool gather_layouts(PyObject *parts, tl_layout **layouts)
{
    for (Py_ssize_t i = 0; i < PyList_Size(parts); i++) {
        PyObject *part = PyList_GetItem(parts, i);
        if (part == Py_None)
            continue;
        if (!(part = blocks_from(part)))
            return false;
        layouts[i] = HANDLE(part)->as_layout;
        PyList_SetItem(parts, i, part);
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
    PyObject *self = parts ? handle_new(type, agent) : NULL;
    size_t count = self ? (size_t)PyList_Size(parts) : 0;
    tl_layout **layouts = self ? PyMem_Calloc(count + 1, sizeof(tl_layout *)) : NULL;
    if (self && !layouts)
        PyErr_NoMemory();
    bool ok = layouts && gather_layouts(parts, layouts) &&
              succeeded(WITHOUT_GIL(tl_view_create(HANDLE(agent)->as_agent, gpu, layouts, count,
                                                   &HANDLE(self)->as_view)));
    PyMem_Free(layouts);
    Py_XDECREF(parts);
    if (!ok)
        Py_CLEAR(self);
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

static void dealloc(PyObject *self)
{
    HANDLE_DEALLOCATE(self, tl_view_release(HANDLE(self)->as_view));
}

static PyObject *describe_view(tl_view *view)
{
    tl_view_info info;
    if (tl_view_describe(view, &info, sizeof info))
        return raise_as(TL_ERR_CLOSED, "the view has been released");
    typedef unsigned long long number;
    return Py_BuildValue("KKKN", (number)(uintptr_t)info.handle, (number)info.elements,
                         (number)info.proxied, text_from(info.explanation));
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *description;
    Py_BEGIN_CRITICAL_SECTION(self);
    description = describe_view(HANDLE(self)->as_view);
    Py_END_CRITICAL_SECTION();
    return description;
}

static PyMethodDef methods[] = {
    {"release", release, METH_NOARGS}, {"describe", describe, METH_NOARGS}, {0}};

PyType_Spec view_spec = {
    .name = "towline._native.View",
    .basicsize = sizeof(struct handle),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, create},
                             {Py_tp_dealloc, dealloc},
                             {Py_tp_traverse, handle_traverse},
                             {Py_tp_methods, methods},
                             {0}},
};
