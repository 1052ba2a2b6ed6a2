/* The library's log, for towline._log. */
#include "native.h"

#define FLUSH_TIME 1000000000

/* The log's thread holds no lock here, and whoever waits for it has released the GIL. */
static void forward(void *Py_UNUSED(unused), tl_log_level level, const char *agent,
                    const char *message)
{
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = call_python("towline._log", "emit", "iNN", (int)level, text_from(agent),
                                   text_from(message));
    if (!result)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    PyGILState_Release(state);
}

static void choose_sink(bool is_python)
{
    bool is_stuck = tl_log_flush(FLUSH_TIME);
    tl_log_set_callback(is_python ? forward : NULL, NULL, is_stuck ? 0 : FLUSH_TIME);
}

PyObject *log_forward(PyObject *Py_UNUSED(module), PyObject *is_on)
{
    RUN_WITHOUT_GIL(choose_sink(is_on == Py_True));
    Py_RETURN_NONE;
}
