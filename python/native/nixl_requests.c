/* NIXL's prepared lists and requests. A request is a towline.Transfer too, and is cancelled as one.
 */
#include "nixl.h"
#include "transfer.h"

struct list {
    struct handle handle;
    nx_list list;
};

struct request {
    struct transfer transfer;
    nx_request request;
};

#define LIST(object) (&((struct list *)(object))->list)
#define REQUEST(object) (&((struct request *)(object))->request)

static void list_dealloc(PyObject *self)
{
    nx_list_release(LIST(self));
    handle_free(self);
}

DEFINE_TYPE(nixl_list, "towline._native.NixlList", struct list, Py_TPFLAGS_HAVE_GC | NO_CONSTRUCTOR,
            {Py_tp_dealloc, list_dealloc}, {Py_tp_traverse, handle_traverse});

PyObject *nixl_prepare_list(PyObject *agent, PyObject *args)
{
    const char *owner;
    struct held_descs held;
    struct backend_list backends;
    if (!nixl_agent_start(agent) ||
        !PyArg_ParseTuple(args, "O&O&O&", parse_name, &owner, parse_descs, &held, parse_backends,
                          &backends))
        return NULL;
    PyObject *self = handle_new(nixl_list_type, agent);
    if (self && !nixl_succeeded(WITHOUT_GIL(nx_list_prepare(CORE(agent), owner, &held.descs,
                                                            BACKENDS(backends), LIST(self)))))
        Py_CLEAR(self);
    Py_DECREF(held.owner);
    return self;
}

/* An empty message leaves the notification as it is, and so does None. */
static nx_status set_message(nx_request *request, const Py_buffer *message)
{
    nx_text text = {message->buf, (size_t)message->len};
    return text.size ? nx_request_set_notification(request, &text) : NX_SUCCESS;
}

static bool borrow_message(PyObject *object, Py_buffer *view)
{
    *view = (Py_buffer){0};
    return object == Py_None || (PyBytes_CheckExact(object) && !PyBytes_Size(object)) ||
           message_from(object, view);
}

/* Takes the core's request, which has been made with that status. */
static PyObject *request_wrap(PyObject *agent, nx_status status, nx_request *request,
                              PyObject *object)
{
    Py_buffer message;
    if (!nixl_succeeded(status))
        return NULL;
    bool ok = borrow_message(object, &message) &&
              (!message.len || nixl_succeeded(WITHOUT_GIL(set_message(request, &message))));
    PyBuffer_Release(&message);
    PyObject *self = ok ? handle_new(nixl_request_type, agent) : NULL;
    if (self) {
        *REQUEST(self) = *request;
        HANDLE(self)->as_transfer = request->transfer;
    } else {
        RUN_WITHOUT_GIL(nx_request_release(request));
    }
    return self;
}

static bool read_side(PyObject *list, PyObject *numbers, struct integers *indices, nx_side *side)
{
    static const nx_list released;
    if (list != Py_None && Py_TYPE(list) != nixl_list_type)
        return PyErr_Format(PyExc_TypeError, "expected a prepared list, not %R", Py_TYPE(list));
    if (!indices_read(numbers, indices))
        return false;
    *side = (nx_side){list == Py_None ? &released : LIST(list), indices->first,
                      (size_t)indices->count, indices->type};
    return true;
}

/* Takes (operation, local, indices, remote, indices, message, skips_merge). */
PyObject *nixl_make_request(PyObject *agent, PyObject *const *args, Py_ssize_t count)
{
    if (count != 7)
        return PyErr_Format(PyExc_TypeError, "expected 7 arguments");
    long operation = PyLong_AsLong(args[0]);
    int skips_merge = PyErr_Occurred() ? -1 : PyObject_IsTrue(args[6]);
    struct integers indices[2] = {0};
    nx_side local = {0}, remote = {0};
    nx_request request;
    PyObject *self = NULL;
    if (skips_merge >= 0 && nixl_agent_start(agent) &&
        read_side(args[1], args[2], &indices[0], &local) &&
        read_side(args[3], args[4], &indices[1], &remote)) {
        nx_status status = WITHOUT_GIL_IF_LONG(
            local.count + remote.count, nx_request_make(CORE(agent), (nx_operation)operation,
                                                        &local, &remote, skips_merge, &request));
        self = request_wrap(agent, status, &request, args[5]);
    }
    integers_release(&indices[0]);
    integers_release(&indices[1]);
    return self;
}

PyObject *nixl_create_request(PyObject *agent, PyObject *args)
{
    int operation;
    struct held_descs local, remote;
    const char *owner;
    PyObject *message;
    struct backend_list backends;
    if (!nixl_agent_start(agent) ||
        !PyArg_ParseTuple(args, "iO&O&O&OO&", &operation, parse_descs, &local, parse_descs, &remote,
                          parse_name, &owner, &message, parse_backends, &backends))
        return NULL;
    nx_request request;
    nx_status status = WITHOUT_GIL(nx_request_create(
        CORE(agent), operation, &local.descs, &remote.descs, owner, BACKENDS(backends), &request));
    PyObject *self = request_wrap(agent, status, &request, message);
    Py_DECREF(local.owner);
    Py_DECREF(remote.owner);
    return self;
}

static PyObject *start(PyObject *self, PyObject *object)
{
    Py_buffer message;
    if (!borrow_message(object, &message))
        return NULL;
    TRANSFER(self)->posting++;
    nx_status status =
        WITHOUT_GIL(set_message(REQUEST(self), &message) ?: nx_request_post(REQUEST(self)));
    TRANSFER(self)->posts += status == NX_IN_PROG;
    TRANSFER(self)->posting--;
    PyBuffer_Release(&message);
    return nixl_succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_done(PyObject *self, PyObject *Py_UNUSED(unused))
{
    unsigned posts = TRANSFER(self)->posts;
    nx_status status = WITHOUT_GIL(nx_request_status(REQUEST(self)));
    if (status != NX_IN_PROG)
        note_end(self, posts);
    return nixl_succeeded(status) ? PyBool_FromLong(status == NX_SUCCESS) : NULL;
}

static PyObject *telemetry(PyObject *self, PyObject *args)
{
    nx_telemetry found;
    PyObject *agent;
    if (!PyArg_ParseTuple(args, "O!", nixl_agent_type, &agent) || !nixl_agent_start(agent) ||
        !nixl_succeeded(WITHOUT_GIL(nx_request_telemetry(CORE(agent), REQUEST(self), &found))))
        return NULL;
    typedef long long number;
    return Py_BuildValue("LLLLL", (number)found.start / 1000, (number)found.post_duration / 1000,
                         (number)found.duration / 1000, (number)found.bytes, (number)found.descs);
}

static PyObject *backend(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const nx_backend *found;
    return nixl_succeeded(nx_request_backend(CORE(HANDLE(self)->agent), REQUEST(self), &found))
               ? PyLong_FromVoidPtr((void *)found)
               : NULL;
}

static PyMethodDef methods[] = {{"start", start, METH_O},
                                {"is_done", is_done, METH_NOARGS},
                                {"telemetry", telemetry, METH_VARARGS},
                                {"backend", backend, METH_NOARGS},
                                {0}};

DEFINE_TYPE(nixl_request, "towline._native.NixlRequest", struct request, NO_CONSTRUCTOR,
            {Py_tp_dealloc, transfer_dealloc}, {Py_tp_methods, methods});
