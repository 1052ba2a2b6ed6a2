/* The agent's calls that exchange metadata by address. */
#include "native.h"

static int handler_raised(void *argument)
{
    struct waiting *waiting = argument;
    PyEval_RestoreThread(waiting->thread_state);
    int failed = PyErr_CheckSignals();
    waiting->thread_state = PyEval_SaveThread();
    return failed;
}

bool begin_waiting(struct waiting *waiting, PyObject *seconds)
{
    waiting->patience = (tl_patience){.is_interrupted = handler_raised, .argument = waiting};
    if (!parse_timeout(seconds, &waiting->patience.timeout))
        return false;
    waiting->thread_state = PyEval_SaveThread();
    return true;
}

bool end_waiting(struct waiting *waiting, tl_status status)
{
    PyEval_RestoreThread(waiting->thread_state);
    if (status && !PyErr_Occurred())
        raise_status(status);
    return !status;
}

PyObject *discovery_listen(PyObject *agent, PyObject *args)
{
    const char *address;
    if (!PyArg_ParseTuple(args, "s", &address))
        return NULL;
    uint16_t port;
    tl_status status;
    WITHOUT_GIL(status, tl_agent_listen(HANDLE(agent)->as_agent, address, &port));
    return status ? raise_status(status) : PyLong_FromLong(port);
}

PyObject *discovery_fetch(PyObject *agent, PyObject *args)
{
    const char *address;
    PyObject *seconds;
    struct waiting waiting;
    if (!PyArg_ParseTuple(args, "sO", &address, &seconds) || !begin_waiting(&waiting, seconds))
        return NULL;
    tl_peer *peer;
    tl_status status = tl_peer_fetch(HANDLE(agent)->as_agent, address, &waiting.patience, &peer);
    return end_waiting(&waiting, status) ? peer_wrap(agent, peer, false) : NULL;
}

/* The regions are None, or an array that holds their ids as uint64 values. */
PyObject *discovery_announce(PyObject *agent, PyObject *args)
{
    const char *address;
    PyObject *ids, *seconds;
    Py_buffer view = {0};
    if (!PyArg_ParseTuple(args, "sOO", &address, &ids, &seconds) ||
        (ids != Py_None && PyObject_GetBuffer(ids, &view, PyBUF_SIMPLE)))
        return NULL;
    tl_agent *own = HANDLE(agent)->as_agent;
    size_t count = (size_t)view.len / sizeof(tl_region_id);
    struct waiting waiting;
    bool ok = begin_waiting(&waiting, seconds);
    if (ok) {
        const tl_patience *patience = &waiting.patience;
        tl_status status = ids == Py_None
                               ? tl_agent_announce(own, address, patience)
                               : tl_agent_announce_partial(own, address, view.buf, count, patience);
        ok = end_waiting(&waiting, status);
    }
    PyBuffer_Release(&view);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *discovery_withdraw(PyObject *agent, PyObject *args)
{
    const char *address;
    PyObject *seconds;
    struct waiting waiting;
    if (!PyArg_ParseTuple(args, "sO", &address, &seconds) || !begin_waiting(&waiting, seconds))
        return NULL;
    tl_status status = tl_agent_withdraw(HANDLE(agent)->as_agent, address, &waiting.patience);
    return end_waiting(&waiting, status) ? Py_NewRef(Py_None) : NULL;
}
