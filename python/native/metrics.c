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
    return Py_BuildValue("NssKKKNKy#K", text_from(traffic->peer), traffic->transport,
                         traffic->operation, traffic->requests, traffic->failures, traffic->bytes,
                         causes, traffic->durations.sum, traffic->durations.buckets,
                         (Py_ssize_t)sizeof traffic->durations.buckets, traffic->queued_time);
}

static PyObject *fallbacks_tuple(const void *entry)
{
    const tl_fallbacks *fallbacks = entry;
    return Py_BuildValue("NsK", text_from(fallbacks->peer), fallbacks->kind, fallbacks->count);
}

DEFINE_LISTING(metrics_list_traffic, tl_metrics_traffic, tl_traffic, traffic_tuple)
DEFINE_LISTING(metrics_list_fallbacks, tl_metrics_fallbacks, tl_fallbacks, fallbacks_tuple)

PyObject *metrics_as_text(PyObject *agent, PyObject *args)
{
    int nixl_names;
    if (!PyArg_ParseTuple(args, "p", &nixl_names))
        return NULL;
    char *text = NULL;
    tl_status status = WITHOUT_GIL(
        tl_metrics_text(HANDLE(agent)->as_agent, nixl_names ? TL_METRICS_NIXL_NAMES : 0, &text));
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
    return none_or_raise(WITHOUT_GIL(tl_metrics_serve(HANDLE(agent)->as_agent, address,
                                                      nixl_names ? TL_METRICS_NIXL_NAMES : 0)));
}

PyObject *metrics_served_port(PyObject *agent, PyObject *Py_UNUSED(unused))
{
    uint16_t port;
    tl_status status = WITHOUT_GIL(tl_metrics_port(HANDLE(agent)->as_agent, &port));
    return status ? raise_status(status) : PyLong_FromLong(port);
}
