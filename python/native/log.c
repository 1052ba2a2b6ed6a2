/* The library's log, for towline._log. */
#include "native.h"

#define FLUSH_TIME 1000000000

/* The log's thread holds no lock here, and whoever waits for it has released the GIL. */
static void forward(void *unused, tl_log_level level, const char *agent, const char *message)
{
    (void)unused;
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("towline._log");
    PyObject *result = module ? PyObject_CallMethod(module, "emit", "iNN", (int)level,
                                                    text_from(agent), text_from(message))
                              : NULL;
    if (!result)
        PyErr_WriteUnraisable(module);
    Py_XDECREF(result);
    Py_XDECREF(module);
    PyGILState_Release(state);
}

static void choose_sink(bool is_python)
{
    bool is_stuck = tl_log_flush(FLUSH_TIME);
    tl_log_set_callback(is_python ? forward : NULL, NULL, is_stuck ? 0 : FLUSH_TIME);
}

PyObject *log_forward(PyObject *module, PyObject *is_on)
{
    (void)module;
    RUN_WITHOUT_GIL(choose_sink(is_on == Py_True));
    Py_RETURN_NONE;
}
