#include "background.h"

#include "platform/patience.h"
#include "platform/system.h"

PyObject *call_python(const char *module_name, const char *name, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *module = arguments ? PyImport_ImportModule(module_name) : NULL;
    PyObject *result = module ? PyObject_CallMethod(module, name, "O", arguments) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(arguments);
    return result;
}

static PyObject *raise_with(tl_status status, PyObject *message)
{
    PyObject *type =
        message ? call_python("towline._errors", "_type_for", "(s)", tl_status_name(status)) : NULL;
    if (type)
        PyErr_SetObject(type, message);
    Py_XDECREF(type);
    Py_XDECREF(message);
    return NULL;
}

PyObject *raise_status(tl_status status)
{
    return PyErr_Occurred() ? NULL : raise_with(status, text_from(tl_last_error()));
}

PyObject *raise_as(tl_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return raise_with(status, message);
}

bool succeeded(tl_status status)
{
    return !status || raise_status(status);
}

PyObject *none_or_raise(tl_status status)
{
    return status ? raise_status(status) : Py_NewRef(Py_None);
}

PyObject *object_or_raise(PyObject *object, tl_status status)
{
    if (!succeeded(status))
        Py_CLEAR(object);
    return object;
}

PyObject *text_from(const char *text)
{
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace")
                : Py_NewRef(Py_None);
}

PyObject *handle_new(PyTypeObject *type, PyObject *agent)
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self)
        HANDLE(self)->agent = Py_XNewRef(agent);
    return self;
}

int handle_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(HANDLE(self)->agent);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

void handle_free(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject *agent = HANDLE(self)->agent;
    PyObject_GC_UnTrack(self);
    PyObject_GC_Del(self);
    Py_XDECREF(agent);
    Py_DECREF(type);
}

PyObject *handle_enter(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self);
}

bool parse_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                     const char *const *names, Py_ssize_t required, PyObject **values)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!names[i])
            return PyErr_Format(PyExc_TypeError, "expected at most %zd arguments", i);
        values[i] = args[i];
    }
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        size_t position = 0;
        while (names[position] && PyUnicode_CompareWithASCIIString(keyword, names[position]))
            position++;
        if (!names[position] || values[position])
            return PyErr_Format(PyExc_TypeError, "%s argument %R",
                                names[position] ? "repeated" : "unexpected", keyword);
        values[position] = args[count + i];
    }
    for (Py_ssize_t i = 0; i < required; i++) {
        if (!values[i])
            return PyErr_Format(PyExc_TypeError, "missing argument '%s'", names[i]);
    }
    return true;
}

bool parse_timeout(PyObject *seconds, int64_t *timeout)
{
    *timeout = TL_FOREVER;
    if (!seconds || seconds == Py_None)
        return true;
    /* Converting the 0 of a poll through a float would allocate one. */
    double value =
        PyLong_CheckExact(seconds) ? PyLong_AsDouble(seconds) : PyFloat_AsDouble(seconds);
    if (PyErr_Occurred())
        return false;
    if (isnan(value))
        return raise_as(TL_ERR_INVALID, "a time limit must be a number of seconds, not nan");
    /* What is left of a deadline that has passed is negative, and must not mean forever. */
    if (value < (double)(INT64_MAX / SECOND / 2))
        *timeout = value > 0 ? (int64_t)(value * SECOND) : 0;
    return true;
}

bool wait_interruptibly(tl_status (*attempt)(void *argument, int64_t timeout), void *argument,
                        int64_t timeout, tl_status *status)
{
    int64_t end = timeout > INTERRUPT_INTERVAL ? clock_now() + timeout : 0;
    for (;;) {
        bool is_last = timeout >= 0 && timeout <= INTERRUPT_INTERVAL;
        *status = WITHOUT_GIL(attempt(argument, is_last ? timeout : INTERRUPT_INTERVAL));
        if (*status != TL_PENDING || is_last)
            return true;
        if (PyErr_CheckSignals())
            return false;
        if (end && (timeout = end - clock_now()) < 0)
            timeout = 0;
    }
}

bool wait_for_handle(PyObject *self, tl_status (*attempt)(void *self, int64_t timeout),
                     const char *condition, const char *remedy, PyObject *const *args,
                     Py_ssize_t count, PyObject *keywords)
{
    static const char *const names[] = {"timeout", NULL};
    PyObject *seconds = NULL;
    int64_t timeout;
    tl_status status;
    if (!parse_arguments(args, count, keywords, names, 0, &seconds) ||
        !parse_timeout(seconds, &timeout) || !wait_interruptibly(attempt, self, timeout, &status))
        return false;
    if (status == TL_PENDING)
        return raise_as(status, "%R %s after %S s; wait again, or %s it", self, condition, seconds,
                        remedy);
    return succeeded(status);
}

int handler_raised(void *Py_UNUSED(unused))
{
    if (background_is_cancelled())
        return true;
    PyGILState_STATE state = PyGILState_Ensure();
    int failed = PyErr_CheckSignals();
    PyGILState_Release(state);
    return failed;
}

int parse_patience(PyObject *seconds, void *result)
{
    tl_patience *patience = result;
    *patience = (tl_patience){.is_interrupted = handler_raised};
    return parse_timeout(seconds, &patience->timeout);
}

PyObject *list_entries(PyObject *self, list_function *list, size_t entry_size,
                       PyObject *(*convert)(const void *entry))
{
    char *entries = NULL;
    size_t capacity, count = 16;
    tl_status status;
    do {
        PyMem_Free(entries);
        if (!(entries = PyMem_Calloc(capacity = count, entry_size)))
            return PyErr_NoMemory();
        status = WITHOUT_GIL(list(HANDLE(self)->any, entries, capacity, &count));
    } while (!status && count > capacity);
    PyObject *items = status ? raise_status(status) : PyList_New((Py_ssize_t)count);
    for (size_t i = 0; items && i < count; i++) {
        PyObject *item = convert(entries + i * entry_size);
        if (!item || PyList_SetItem(items, (Py_ssize_t)i, item))
            Py_CLEAR(items);
    }
    PyMem_Free(entries);
    return items;
}

void wait_until_unlocked(PyObject *agent)
{
    tl_agent_info info;
    RUN_WITHOUT_GIL(tl_agent_describe(HANDLE(agent)->as_agent, &info, sizeof info));
}

bool message_from(PyObject *object, Py_buffer *view)
{
    if (!PyUnicode_Check(object))
        return PyObject_GetBuffer(object, view, PyBUF_SIMPLE) == 0;
    static const struct limit bytes = {TL_MAX_NOTIFICATION, "a notification", "bytes"};
    if (!limit_check(&bytes, (uint64_t)PyUnicode_GetLength(object))) /* before it is encoded */
        return false;
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(object, &size);
    return text && PyBuffer_FillInfo(view, object, (void *)text, size, true, PyBUF_SIMPLE) == 0;
}

int parse_region_ids(PyObject *object, void *result)
{
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_Parse(object, "z#", &bytes, &size))
        return false;
    *(struct region_ids *)result =
        (struct region_ids){(const tl_region_id *)bytes, (size_t)size / sizeof(tl_region_id)};
    return true;
}

int parse_options(PyObject *pairs, void *result)
{
    struct option_list *options = result;
    Py_ssize_t count = PyTuple_Size(pairs);
    if (count > MAX_OPTIONS)
        raise_as(TL_ERR_INVALID, "there are not %zd options", count);
    bool ok = count >= 0 && count <= MAX_OPTIONS;
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "ss", &options->at[i].name,
                              &options->at[i].value);
    options->count = (size_t)count;
    return ok;
}
