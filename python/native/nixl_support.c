/* NIXL's errors, log and descriptor lists, and the module's functions for the nixl package. */
#include "nixl.h"

#include "core/settings.h"

/* A warning comes from a thread that may hold a lock, or that the GIL's holder waits for. */
struct warning {
    struct warning *next;
    tl_log_level level;
    char message[];
};

static struct warning *_Atomic warnings;

static void emit(tl_log_level level, const char *message)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *result = call_python("nixl._errors", "emit", "iN", (int)level, text_from(message));
    if (!result)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    PyErr_Restore(type, error, traceback);
}

void nixl_log(tl_log_level level, const char *message)
{
    if (level == TL_LOG_ERROR && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        emit(level, message);
        PyGILState_Release(state);
        return;
    }
    struct warning *warning = malloc(sizeof *warning + strlen(message) + 1);
    if (!warning)
        return;
    *warning = (struct warning){warnings, level};
    memcpy(warning->message, message, strlen(message) + 1);
    while (!atomic_compare_exchange_weak(&warnings, &warning->next, warning))
        continue;
}

static void emit_oldest_first(struct warning *newest)
{
    struct warning *oldest = NULL, *next;
    for (; newest; newest = next) {
        next = newest->next;
        newest->next = oldest;
        oldest = newest;
    }
    for (; oldest; oldest = next) {
        next = oldest->next;
        emit(oldest->level, oldest->message);
        free(oldest);
    }
}

bool nixl_succeeded(nx_status status)
{
    if (status >= 0 || PyErr_Occurred())
        return status >= 0;
    tl_status cause = nx_last_cause();
    PyObject *error = call_python("nixl._errors", "error_for", "sNz", nx_status_name(status),
                                  text_from(nx_last_error()), cause ? tl_status_name(cause) : NULL);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return false;
}

PyObject *nixl_none_or_raise(nx_status status)
{
    bool ok = nixl_succeeded(status);
    if (warnings)
        emit_oldest_first(atomic_exchange(&warnings, NULL));
    return ok ? Py_NewRef(Py_None) : NULL;
}

int parse_name(PyObject *text, void *result)
{
    Py_ssize_t size;
    const char *bytes = PyUnicode_CheckExact(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    if (bytes && strlen(bytes) == (size_t)size) { /* PyArg_Parse() is a tenth of a notification */
        *(const char **)result = bytes;
        return true;
    }
    PyErr_Clear();
    if (PyByteArray_Check(text)) { /* copied, since another thread could resize it */
        static _Thread_local char copy[TL_MAX_NAME + 2];
        *stpncpy(copy, PyByteArray_AsString(text), sizeof copy - 1) = '\0';
        *(const char **)result = copy;
        return true;
    }
    return PyArg_Parse(text, PyBytes_Check(text) ? "y" : "s", result);
}

int parse_backends(PyObject *handles, void *result)
{
    static const struct limit limit = {MOST_BACKENDS, "a call", "backends"};
    struct backend_list *backends = result;
    backends->count = 0;
    int is_given = PyObject_IsTrue(handles);
    PyObject *list = is_given > 0 ? list_within(handles, &limit) : NULL;
    for (Py_ssize_t i = 0; list && i < PyList_Size(list) && !PyErr_Occurred(); i++)
        backends->at[backends->count++] = PyLong_AsVoidPtr(PyList_GetItem(list, i));
    Py_XDECREF(list);
    return !PyErr_Occurred();
}

static nx_text text_of(const nx_descs *descs, size_t row)
{
    return ((const nx_text *)descs->texts)[row];
}

/* An array of nx_text that borrow from the tuple, in a bytearray. */
static PyObject *index_texts(PyObject *texts, nx_descs *descs)
{
    if (!PyTuple_Check(texts) || (size_t)PyTuple_Size(texts) != descs->count)
        return PyErr_Format(PyExc_TypeError, "expected a text for each row");
    PyObject *index =
        PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)(descs->count * sizeof(nx_text)));
    nx_text *each = index ? (nx_text *)PyByteArray_AsString(index) : NULL;
    descs->texts = each;
    descs->text_of = text_of;
    for (size_t row = 0; index && row < descs->count; row++) {
        char *bytes = NULL;
        Py_ssize_t size = 0;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(texts, (Py_ssize_t)row), &bytes, &size))
            Py_CLEAR(index);
        else
            each[row] = (nx_text){bytes, (size_t)size};
    }
    return index;
}

int parse_descs(PyObject *fields, void *result)
{
    struct held_descs *held = result;
    if (!fields) { /* a later argument was refused */
        Py_CLEAR(held->owner);
        return true;
    }
    int memory, width;
    PyObject *words, *texts;
    Py_buffer view;
    if (!PyArg_ParseTuple(fields, "iOiO", &memory, &words, &width, &texts))
        return false;
    PyObject *pinned = PyMemoryView_FromObject(words); /* an array that is viewed cannot move */
    if (!pinned || PyObject_GetBuffer(pinned, &view, PyBUF_C_CONTIGUOUS)) {
        Py_XDECREF(pinned);
        return false;
    }
    size_t step = (width == 5 ? 5 : 3) * sizeof(uint64_t);
    *held =
        (struct held_descs){{memory, view.buf, (size_t)view.len / step, step, width == 5}, pinned};
    PyBuffer_Release(&view);
    if (texts != Py_None)
        held->owner = Py_BuildValue("NON", pinned, texts, index_texts(texts, &held->descs));
    return held->owner ? Py_CLEANUP_SUPPORTED : false;
}

PyObject *nixl_serialize(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct held_descs held;
    int kind;
    if (!PyArg_ParseTuple(args, "O&i", parse_descs, &held, &kind))
        return NULL;
    void *bytes = NULL;
    size_t size;
    PyObject *result = nixl_succeeded(nx_descs_serialize(&held.descs, kind, &bytes, &size))
                           ? PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size)
                           : NULL;
    free(bytes);
    Py_DECREF(held.owner);
    return result;
}

PyObject *nixl_deserialize(PyObject *Py_UNUSED(module), PyObject *payload)
{
    char *bytes;
    Py_ssize_t size;
    nx_descs_reader reader;
    if (PyBytes_AsStringAndSize(payload, &bytes, &size))
        return NULL;
    if (nx_descs_open(bytes, (size_t)size, &reader))
        return PyErr_Format(PyExc_ValueError, "%s", nx_last_error());
    Py_ssize_t count = (Py_ssize_t)reader.count;
    PyObject *words = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(nx_desc));
    PyObject *texts = words ? PyList_New(reader.kind == NX_XFER_LIST ? 0 : count) : NULL;
    nx_desc *rows = words ? (nx_desc *)PyByteArray_AsString(words) : NULL;
    nx_text text;
    for (Py_ssize_t row = 0; texts && nx_descs_next(&reader, &rows[row], &text); row++) {
        if (reader.kind == NX_XFER_LIST)
            continue;
        PyObject *item = PyBytes_FromStringAndSize(text.bytes, (Py_ssize_t)text.size);
        if (!item || PyList_SetItem(texts, row, item))
            Py_CLEAR(texts);
    }
    return Py_BuildValue("iiNN", (int)reader.kind, (int)reader.memory, words, texts);
}

static PyObject *options_dict(const tl_option *options, size_t count)
{
    PyObject *dict = PyDict_New();
    for (size_t i = 0; dict && i < count; i++) {
        PyObject *value = text_from(options[i].value);
        if (!value || PyDict_SetItemString(dict, options[i].name, value))
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

PyObject *nixl_plugin_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && nx_plugin_at(i); i++) {
        PyObject *name = text_from(nx_plugin_at(i)->name);
        if (!name || PyList_Append(names, name))
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

PyObject *nixl_describe_plugin(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    const nx_plugin *plugin;
    if (!PyArg_ParseTuple(args, "s", &name) || !nixl_succeeded(nx_plugin_find(name, &plugin)))
        return NULL;
    return Py_BuildValue(plugin->memory_count == 2 ? "N[ss]" : "N[sss]",
                         options_dict(plugin->defaults, plugin->default_count),
                         nx_memory_name(plugin->memory[0]), nx_memory_name(plugin->memory[1]),
                         nx_memory_name(plugin->memory[2]));
}

PyObject *nixl_agent_options(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct option_list given;
    const char *folder = NULL;
    if (!PyArg_ParseTuple(args, "O&z", parse_options, &given, &folder))
        return NULL;
    struct options options = {0};
    PyObject *none = nixl_none_or_raise(
        settings_for_agent(given.at, given.count, folder ?: RDMA_FOLDER, &options));
    PyObject *dict = none ? options_dict(options.at, options.count) : NULL;
    Py_XDECREF(none);
    options_drop(&options);
    return dict;
}

PyObject *nixl_open_etcd(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *agent;
    PyObject *self =
        PyArg_ParseTuple(args, "O!", agent_type, &agent) ? handle_new(directory_type, agent) : NULL;
    if (!self)
        return NULL;
    wait_until_unlocked(agent);
    if (!nixl_succeeded(settings_open_etcd(HANDLE(agent)->as_agent, &HANDLE(self)->as_directory)))
        Py_CLEAR(self);
    return self;
}
