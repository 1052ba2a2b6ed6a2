/* towline.Transfer. A transfer that is dropped while live runs on, like a task or a future. */
#include "transfer.h"

#include "background.h"

static bool has_ended(PyObject *self)
{
    return !TRANSFER(self)->posting && TRANSFER(self)->posts == TRANSFER(self)->posts_ended;
}

PyObject *transfer_wrap(PyObject *agent, tl_transfer *transfer)
{
    PyObject *self = handle_new(transfer_type, agent);
    if (self) {
        HANDLE(self)->as_transfer = transfer;
        atomic_init(&TRANSFER(self)->posts, 1);
    } else {
        RUN_WITHOUT_GIL(tl_transfer_release(transfer));
    }
    return self;
}

void transfer_dealloc(PyObject *self)
{
    if (has_ended(self)) {
        tl_transfer_detach(HANDLE(self)->as_transfer);
    } else {
        PyObject_GC_UnTrack(self); /* as in DEFINE_DEALLOC */
        RUN_WITHOUT_GIL(tl_transfer_detach(HANDLE(self)->as_transfer));
    }
    handle_free(self);
}

static PyObject *post(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    static const char *const names[] = {"notify", "after", NULL};
    PyObject *values[2] = {0};
    if (!parse_arguments(args, count, keywords, names, 0, values))
        return NULL;
    TRANSFER(self)->posting++;
    bool ok = posting_repost(HANDLE(self)->as_transfer, values[0], values[1]);
    TRANSFER(self)->posts += ok;
    TRANSFER(self)->posting--;
    return ok ? Py_NewRef(self) : NULL;
}

static tl_status attempt_one(void *self, int64_t timeout)
{
    unsigned posts = TRANSFER(self)->posts;
    tl_status status = tl_transfer_wait(HANDLE(self)->as_transfer, timeout);
    if (status != TL_PENDING)
        note_end(self, posts);
    return status;
}

tl_status transfer_poll(PyObject *self)
{
    return WITHOUT_GIL(attempt_one(self, 0));
}

static PyObject *poll(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_status status = transfer_poll(self);
    return status < 0 ? raise_status(status) : PyBool_FromLong(status == TL_OK);
}

static PyObject *wait(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    bool ok =
        wait_for_handle(self, attempt_one, "is still running", "cancel", args, count, keywords);
    return ok ? Py_NewRef(self) : NULL;
}

static tl_status run_cancel(void *transfer, tl_region_id Py_UNUSED(none))
{
    tl_transfer_cancel(transfer);
    return TL_OK;
}

PyObject *transfer_cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    unsigned posts = TRANSFER(self)->posts;
    if (has_ended(self))
        Py_RETURN_NONE;
    if (background_run_on(self, run_cancel, 0, !agent_may_hang(HANDLE(self)->agent)))
        return NULL;
    note_end(self, posts);
    Py_RETURN_NONE;
}

PyObject *transfer_abort(PyObject *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *none = transfer_cancel(self, NULL);
    if (none) {
        PyErr_Restore(type, error, traceback);
    } else { /* an interrupt of the cancel goes first, since the transfer has not ended */
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
    Py_XDECREF(none);
    return NULL;
}

static tl_status describe(PyObject *self, tl_transfer_info *info)
{
    return WITHOUT_GIL(tl_transfer_describe(HANDLE(self)->as_transfer, info, sizeof *info));
}

static const char *state_of(const tl_transfer_info *info)
{
    return info->status == TL_OK            ? "done"
           : info->status == TL_PENDING     ? "running"
           : info->status == TL_ERR_INVALID ? "new"
                                            : "failed";
}

static PyObject *seconds_or_none(int64_t nanoseconds)
{
    return nanoseconds ? PyFloat_FromDouble((double)nanoseconds / 1e9) : Py_NewRef(Py_None);
}

enum field {
    STATE,
    TRANSPORT,
    BYTES,
    BYTES_DONE,
    BYTES_MAPPED,
    BYTES_DIRECT,
    POSTED_AT,
    POST_DURATION,
    DURATION
};

static PyObject *get_field(PyObject *self, void *field)
{
    tl_transfer_info info;
    tl_status status = describe(self, &info);
    if (status)
        return raise_status(status);
    switch ((uintptr_t)field) {
    case STATE:
        return text_from(state_of(&info));
    case TRANSPORT:
        return text_from(info.transport);
    case BYTES:
        return PyLong_FromUnsignedLongLong(info.bytes);
    case BYTES_DONE:
        return PyLong_FromUnsignedLongLong(info.bytes_done);
    case BYTES_MAPPED:
        return PyLong_FromUnsignedLongLong(info.bytes_mapped);
    case BYTES_DIRECT:
        return PyLong_FromUnsignedLongLong(info.bytes_direct);
    case POSTED_AT:
        return seconds_or_none(info.posted_at);
    case POST_DURATION:
        return seconds_or_none(info.post_duration);
    default:
        return seconds_or_none(info.duration);
    }
}

static PyObject *get_segments(PyObject *self, void *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(
        WITHOUT_GIL(tl_transfer_segments(HANDLE(self)->as_transfer)));
}

static PyObject *repr(PyObject *self)
{
    tl_transfer_info info;
    if (describe(self, &info))
        return PyUnicode_FromString("<Transfer of the parent process>");
    bool failed = info.status < 0 && info.status != TL_ERR_INVALID;
    return PyUnicode_FromFormat("<Transfer %s%s%s: %llu of %llu bytes%s%s>", state_of(&info),
                                failed ? ", " : "", failed ? tl_status_name(info.status) : "",
                                (unsigned long long)info.bytes_done, (unsigned long long)info.bytes,
                                info.transport ? " over " : "",
                                info.transport ? info.transport : "");
}

static PyMethodDef methods[] = {
    {"post", METHOD(post), FAST_WITH_KEYWORDS,
     "post($self, notify=..., after=...)\n--\n\nStart the transfer, or start it again after it has "
     "ended.\n\n"
     "If `notify` is given it replaces the notification; None removes it. For `after`, see "
     "Agent.read()."},
    {"poll", poll, METH_NOARGS,
     "poll($self)\n--\n\nTrue once it has succeeded, False while it runs. Raises if it failed."},
    {"wait", METHOD(wait), FAST_WITH_KEYWORDS,
     "wait($self, timeout=None)\n--\n\nReturn the transfer once it has succeeded. Raises if it "
     "failed.\n\nAfter a WaitTimeoutError or Ctrl-C it is still running."},
    {"cancel", transfer_cancel, METH_NOARGS,
     "cancel($self)\n--\n\nEnd it if it is running. Afterwards nothing touches its local memory."},
    {"__enter__", handle_enter, METH_NOARGS},
    {"__exit__", transfer_cancel, METH_VARARGS},
    {"send", awaiting_send, METH_O, "A coroutine's method, for asyncio."},
    {"throw", awaiting_throw, METH_VARARGS, "A coroutine's method, for asyncio."},
    {"close", transfer_cancel, METH_NOARGS, "A coroutine's method, for asyncio."},
    {0}};

static PyGetSetDef attributes[] = {
    {"state", get_field, NULL, "'new', 'running', 'done' or 'failed'.", (void *)STATE},
    {"transport", get_field, NULL, "What carries it, once something does.", (void *)TRANSPORT},
    {"nbytes", get_field, NULL, "Its size.", (void *)BYTES},
    {"bytes_done", get_field, NULL, "How much is known to be in place.", (void *)BYTES_DONE},
    {"bytes_mapped", get_field, NULL, "How much took the one-copy path.", (void *)BYTES_MAPPED},
    {"bytes_direct", get_field, NULL, "How much a NIC moved in place.", (void *)BYTES_DIRECT},
    {"posted_at", get_field, NULL, "On the clock of time.monotonic().", (void *)POSTED_AT},
    {"post_duration", get_field, NULL, "Seconds that posting took.", (void *)POST_DURATION},
    {"duration", get_field, NULL, "Seconds from posting to the end.", (void *)DURATION},
    {"segments", get_segments, NULL, "Pieces left after merging neighbours on both sides."},
    {0}};

PyDoc_STRVAR(doc, "A read, write or copy. Wait for it, poll it or await it.\n\n"
                  "Leaving a `with` block cancels it if it still runs.");

DEFINE_TYPE(transfer, "towline.Transfer", struct transfer,
            Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE | NO_CONSTRUCTOR,
            {Py_tp_dealloc, transfer_dealloc}, {Py_tp_traverse, handle_traverse},
            {Py_tp_methods, methods}, {Py_tp_doc, (char *)doc}, {Py_tp_repr, repr},
            {Py_tp_getset, attributes}, {Py_am_await, awaiting_begin});
