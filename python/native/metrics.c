/* The agent's calls behind towline.Metrics. */
#include "native.h"

#include <towline/metrics.h>

static PyObject *traffic_tuple(const void *entry)
{
    const tl_traffic *traffic = entry;
    PyObject *causes = PyDict_New();
    for (int cause = 1; causes && cause < TL_CAUSES; cause++) {
        if (!traffic->causes[cause])
            continue;
        PyObject *count = PyLong_FromUnsignedLongLong(traffic->causes[cause]);
        if (!count || PyDict_SetItemString(causes, tl_status_name(-cause), count))
            Py_CLEAR(causes);
        Py_XDECREF(count);
    }
    return Py_BuildValue("NssKKKNKy#", text_from(traffic->peer), traffic->transport,
                         traffic->operation, traffic->requests, traffic->failures, traffic->bytes,
                         causes, traffic->durations.sum, traffic->durations.buckets,
                         (Py_ssize_t)sizeof traffic->durations.buckets);
}

static PyObject *fallbacks_tuple(const void *entry)
{
    const tl_fallbacks *fallbacks = entry;
    return Py_BuildValue("NsK", text_from(fallbacks->peer), fallbacks->kind, fallbacks->count);
}

static PyObject *list_entries(PyObject *agent, bool of_traffic)
{
    tl_agent *own = HANDLE(agent)->as_agent;
    size_t size = of_traffic ? sizeof(tl_traffic) : sizeof(tl_fallbacks), room, count = 16;
    void *entries = NULL;
    tl_status status;
    do {
        free(entries);
        if (!(entries = calloc(room = count, size)))
            return PyErr_NoMemory();
        WITHOUT_GIL(status, of_traffic ? tl_metrics_traffic(own, entries, size, room, &count)
                                       : tl_metrics_fallbacks(own, entries, size, room, &count));
    } while (!status && count > room);
    PyObject *list = status ? raise_status(status) : PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = (of_traffic ? traffic_tuple : fallbacks_tuple)((char *)entries + i * size);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item))
            Py_CLEAR(list);
    }
    free(entries);
    return list;
}

PyObject *metrics_list_traffic(PyObject *agent, PyObject *unused)
{
    (void)unused;
    return list_entries(agent, true);
}

PyObject *metrics_list_fallbacks(PyObject *agent, PyObject *unused)
{
    (void)unused;
    return list_entries(agent, false);
}

PyObject *metrics_as_text(PyObject *agent, PyObject *args)
{
    int nixl_names;
    if (!PyArg_ParseTuple(args, "p", &nixl_names))
        return NULL;
    char *text = NULL;
    tl_status status;
    WITHOUT_GIL(status, tl_metrics_text(HANDLE(agent)->as_agent,
                                        nixl_names ? TL_METRICS_NIXL_NAMES : 0, &text));
    PyObject *result = status ? raise_status(status) : text_from(text);
    free(text);
    return result;
}

PyObject *metrics_serve(PyObject *agent, PyObject *args)
{
    const char *address;
    int nixl_names;
    if (!PyArg_ParseTuple(args, "sp", &address, &nixl_names))
        return NULL;
    tl_status status;
    WITHOUT_GIL(status, tl_metrics_serve(HANDLE(agent)->as_agent, address,
                                         nixl_names ? TL_METRICS_NIXL_NAMES : 0));
    return none_or_raise(status);
}

PyObject *metrics_served_port(PyObject *agent, PyObject *unused)
{
    (void)unused;
    uint16_t port;
    tl_status status;
    WITHOUT_GIL(status, tl_metrics_port(HANDLE(agent)->as_agent, &port));
    return status ? raise_status(status) : PyLong_FromLong(port);
}
