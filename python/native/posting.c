/* An agent's read(), write(), copy() and prepare(). */
#include "native.h"

enum intent { READ, WRITE, COPY, PREPARE };

static bool check_sides(PyObject *self, enum intent intent, PyObject *source, PyObject *into)
{
    static const char *const rules[] = {"read() goes into this agent's own memory",
                                        "write() takes this agent's own memory",
                                        "copy() stays within this agent's own memory"};
    if (HANDLE(source)->agent != self || HANDLE(into)->agent != self)
        return raise_as(TL_ERR_INVALID, "these blocks were made through another agent");
    const tl_peer *own = tl_agent_self(HANDLE(self)->as_agent);
    const tl_peer *from = tl_layout_owner(HANDLE(source)->as_layout);
    const tl_peer *to = tl_layout_owner(HANDLE(into)->as_layout);
    if (intent == PREPARE || ((intent == READ || from == own) && (intent == WRITE || to == own)))
        return true;
    return raise_as(TL_ERR_INVALID,
                    "%s, but the source belongs to '%s' and the destination to '%s'", rules[intent],
                    tl_peer_name(from), tl_peer_name(to));
}

/* The layouts of one transfer, or of a group's parts. */
struct sides {
    tl_layout **sources, **destinations;
    size_t count; /* 0 unless it is a group */
};

struct request {
    PyObject *source, *into, *message, *deadline, *after;
};

/* A notification's bytes, borrowed so that a whole post needs the GIL released only once. */
struct message {
    bool is_given;
    const void *bytes; /* NULL for none */
    Py_buffer view;
};

static bool borrow_message(PyObject *object, struct message *message)
{
    *message = (struct message){.is_given = object};
    if (!object || object == Py_None)
        return true;
    if (!message_from(object, &message->view))
        return false;
    message->bytes = message->view.len ? message->view.buf : "";
    return true;
}

static bool post_after_stream(tl_transfer *transfer, PyObject *after)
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

/* Runs without the GIL. TL_PENDING means that a GPU stream must be looked up first, in Python. */
static tl_status start(tl_transfer *transfer, const struct message *message, bool posts,
                       PyObject *after)
{
    tl_status status = message->is_given ? tl_transfer_set_notification(transfer, message->bytes,
                                                                        (size_t)message->view.len)
                                         : TL_OK;
    if (status || !posts)
        return status;
    bool follows_stream = after ? after != Py_None : tl_transfer_gpu(transfer) >= 0;
    return follows_stream ? TL_PENDING : tl_transfer_post(transfer);
}

static bool finish(tl_transfer *transfer, tl_status status, struct message *message,
                   PyObject *after)
{
    bool ok = status == TL_PENDING ? post_after_stream(transfer, after) : succeeded(status);
    PyBuffer_Release(&message->view);
    return ok;
}

bool posting_repost(tl_transfer *transfer, PyObject *object, PyObject *after)
{
    struct message message;
    if (!borrow_message(object, &message))
        return false;
    tl_status status = WITHOUT_GIL(start(transfer, &message, true, after));
    return finish(transfer, status, &message, after);
}

static tl_status create(struct sides sides, int64_t timeout, tl_transfer **transfer)
{
    tl_status status =
        sides.count
            ? tl_transfer_create_group(sides.sources, sides.destinations, sides.count, transfer)
            : tl_transfer_create(*sides.sources, *sides.destinations, transfer);
    return status || timeout < 0 ? status : tl_transfer_set_deadline(*transfer, timeout);
}

static PyObject *make_transfer(PyObject *self, enum intent intent, struct sides sides,
                               const struct request *request)
{
    int64_t timeout;
    struct message message;
    if (!parse_timeout(request->deadline, &timeout) ||
        !borrow_message(request->message == Py_None ? NULL : request->message, &message))
        return NULL;
    tl_transfer *transfer = NULL;
    bool takes_lock = intent != PREPARE || message.is_given || timeout >= 0 || sides.count;
    tl_status status =
        takes_lock
            ? WITHOUT_GIL(create(sides, timeout, &transfer)
                              ?: start(transfer, &message, intent != PREPARE, request->after))
            : WITHOUT_GIL_IF_LONG(tl_layout_blocks(*sides.sources) +
                                      tl_layout_blocks(*sides.destinations),
                                  create(sides, timeout, &transfer));
    if (!finish(transfer, status, &message, request->after)) {
        RUN_WITHOUT_GIL(tl_transfer_release(transfer));
        return NULL;
    }
    PyObject *wrapped = transfer_wrap(self, transfer);
    /* A handler that raised after this call would leave the caller no handle to cancel with. */
    if (wrapped && PyErr_CheckSignals()) {
        transfer_abort(wrapped);
        Py_CLEAR(wrapped);
    }
    return wrapped;
}

/* Sets `blocks` to new references, which the caller releases even if this fails. */
static bool resolve_pair(PyObject *self, enum intent intent, PyObject *source, PyObject *into,
                         PyObject *blocks[2])
{
    if (Py_TYPE(source) != blocks_type && PyObject_HasAttrString(source, "_check_pair")) {
        PyObject *checked = PyObject_CallMethod(source, "_check_pair", "(O)", into);
        if (!checked)
            return false;
        Py_DECREF(checked);
    }
    return (blocks[0] = blocks_from(source)) && (blocks[1] = blocks_from(into)) &&
           check_sides(self, intent, blocks[0], blocks[1]);
}

static PyObject *make_single(PyObject *self, enum intent intent, const struct request *request)
{
    PyObject *blocks[2] = {0}, *transfer = NULL;
    if (resolve_pair(self, intent, request->source, request->into, blocks)) {
        struct sides sides = {&HANDLE(blocks[0])->as_layout, &HANDLE(blocks[1])->as_layout};
        transfer = make_transfer(self, intent, sides, request);
    }
    Py_XDECREF(blocks[0]);
    Py_XDECREF(blocks[1]);
    return transfer;
}

static void add_part_note(Py_ssize_t number)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallMethod(error, "add_note", "N",
                                   PyUnicode_FromFormat("in part %zd of the group", number)));
    PyErr_Restore(type, error, traceback);
}

static PyObject *make_parts(PyObject *self, enum intent intent, PyObject *sources,
                            PyObject *destinations, const struct request *request)
{
    Py_ssize_t count = PyList_Size(sources);
    if (!count || count != PyList_Size(destinations))
        return raise_as(
            TL_ERR_INVALID,
            "a group has a destination for each source, and at least one; these are %zd and %zd",
            PyList_Size(destinations), count);
    PyObject **blocks = PyMem_Calloc(2 * (size_t)count, sizeof(PyObject *));
    tl_layout **layouts = PyMem_Calloc(2 * (size_t)count, sizeof(tl_layout *));
    bool ok = blocks && layouts;
    if (!ok)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        ok = resolve_pair(self, intent, PyList_GetItem(sources, i), PyList_GetItem(destinations, i),
                          &blocks[2 * i]);
        if (!ok)
            add_part_note(i);
        layouts[i] = ok ? HANDLE(blocks[2 * i])->as_layout : NULL;
        layouts[count + i] = ok ? HANDLE(blocks[2 * i + 1])->as_layout : NULL;
    }
    PyObject *transfer =
        ok ? make_transfer(self, intent, (struct sides){layouts, layouts + count, (size_t)count},
                           request)
           : NULL;
    for (Py_ssize_t i = 0; blocks && i < 2 * count; i++)
        Py_XDECREF(blocks[i]);
    PyMem_Free(blocks);
    PyMem_Free(layouts);
    return transfer;
}

static bool is_list(PyObject *object)
{
    return Py_TYPE(object) != blocks_type && (PyList_Check(object) || PyTuple_Check(object));
}

static PyObject *make_group(PyObject *self, enum intent intent, const struct request *request)
{
    if (!is_list(request->source) || !is_list(request->into))
        return PyErr_Format(PyExc_TypeError, "for a group, both sides are lists of its parts");
    static const struct limit parts = {TL_MAX_PARTS, "a group", "parts"};
    /* Copies, which no other thread can change. */
    PyObject *sources = list_within(request->source, &parts);
    PyObject *destinations = sources ? list_within(request->into, &parts) : NULL;
    PyObject *transfer =
        destinations ? make_parts(self, intent, sources, destinations, request) : NULL;
    Py_XDECREF(sources);
    Py_XDECREF(destinations);
    return transfer;
}

static PyObject *transfer_call(PyObject *self, enum intent intent, PyObject *const *args,
                               Py_ssize_t count, PyObject *keywords)
{
    static const char *const names[] = {"source", "into", "notify", "deadline", "after", NULL};
    PyObject *values[5] = {0};
    if (!parse_arguments(args, count, keywords, names, 2, values))
        return NULL;
    struct request request = {values[0], values[1], values[2], values[3], values[4]};
    if (intent == PREPARE && request.after)
        return PyErr_Format(PyExc_TypeError, "give `after` to post(), not to prepare()");
    bool is_group = is_list(request.source) || is_list(request.into);
    return (is_group ? make_group : make_single)(self, intent, &request);
}

#define TRANSFER_METHOD(name, intent)                                                           \
    PyObject *name(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) \
    {                                                                                           \
        return transfer_call(self, intent, args, count, keywords);                              \
    }

TRANSFER_METHOD(posting_read, READ)
TRANSFER_METHOD(posting_write, WRITE)
TRANSFER_METHOD(posting_copy, COPY)
TRANSFER_METHOD(posting_prepare, PREPARE)
