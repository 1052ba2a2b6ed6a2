/* towline.Lease, and a holder's use of its ticket. A lease that is dropped is revoked. */
#include "native.h"

static const char *const states[] = {[TL_LEASE_LIVE] = "live",
                                     [TL_LEASE_USED] = "used",
                                     [TL_LEASE_EXPIRED] = "expired",
                                     [TL_LEASE_REVOKED] = "revoked"};

static bool parse_mode(PyObject *mode, uint32_t *rights)
{
    static const char *const modes[] = {
        [TL_LEASE_READ] = "r", [TL_LEASE_WRITE] = "w", [TL_LEASE_READ | TL_LEASE_WRITE] = "rw"};
    for (*rights = TL_LEASE_READ; *rights < sizeof modes / sizeof *modes; ++*rights) {
        if (!mode ||
            (PyUnicode_Check(mode) && !PyUnicode_CompareWithASCIIString(mode, modes[*rights])))
            return true;
    }
    return raise_as(TL_ERR_INVALID, "a lease's mode is 'r', 'w' or 'rw', not %R", mode);
}

/* Refused here, because the library's error would quote a negative duration as 0. */
static bool parse_duration(PyObject *seconds, int64_t *duration)
{
    return parse_timeout(seconds, duration) &&
           (*duration ||
            raise_as(TL_ERR_INVALID, "a lease lasts for a positive time, not %S s", seconds));
}

static bool parse_uses(PyObject *object, uint64_t *uses)
{
    *uses = 0;
    if (!object || object == Py_None)
        return true;
    Py_ssize_t count = PyNumber_AsSsize_t(object, NULL);
    if (PyErr_Occurred())
        return false;
    *uses = (uint64_t)count;
    return count > 0 || raise_as(TL_ERR_INVALID, "`uses` is at least 1, or None; not %R", object);
}

PyObject *lease_create(PyObject *agent, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    static const char *const names[] = {"blocks", "duration", "mode", "uses", NULL};
    PyObject *values[4] = {0}, *blocks;
    int64_t duration;
    uint32_t rights;
    uint64_t uses;
    if (!parse_arguments(args, count, keywords, names, 2, values) ||
        !parse_duration(values[1], &duration) || !parse_mode(values[2], &rights) ||
        !parse_uses(values[3], &uses) || !(blocks = blocks_from(values[0])))
        return NULL;
    PyObject *self = HANDLE(blocks)->agent == agent
                         ? handle_new(lease_type, agent)
                         : raise_as(TL_ERR_INVALID, "these blocks were made through another agent");
    if (self)
        self = object_or_raise(
            self, WITHOUT_GIL(tl_lease_grant(HANDLE(blocks)->as_layout, rights, duration, uses,
                                             &HANDLE(self)->as_lease)));
    Py_DECREF(blocks);
    return self;
}

DEFINE_DEALLOC(tl_lease_release)

static bool describe(PyObject *self, tl_lease_info *info)
{
    return succeeded(WITHOUT_GIL(tl_lease_describe(HANDLE(self)->as_lease, info, sizeof *info)));
}

enum field { STATE, USES, BYTES, EXPIRES_AT };

static PyObject *get_field(PyObject *self, void *field)
{
    tl_lease_info info;
    if (!describe(self, &info))
        return NULL;
    switch ((uintptr_t)field) {
    case STATE:
        return text_from(states[info.state]);
    case USES:
        return PyLong_FromUnsignedLongLong(info.uses);
    case BYTES:
        return PyLong_FromUnsignedLongLong(info.bytes);
    default:
        return info.expires_at == TL_FOREVER ? Py_NewRef(Py_None)
                                             : PyFloat_FromDouble((double)info.expires_at / 1e9);
    }
}

static PyObject *get_ticket(PyObject *self, void *Py_UNUSED(unused))
{
    return PyBytes_FromStringAndSize(tl_lease_ticket(HANDLE(self)->as_lease), TL_TICKET_SIZE);
}

static PyObject *renew(PyObject *self, PyObject *seconds)
{
    int64_t duration;
    if (!parse_duration(seconds, &duration))
        return NULL;
    return none_or_raise(WITHOUT_GIL(tl_lease_renew(HANDLE(self)->as_lease, duration)));
}

static PyObject *revoke_lease(PyObject *self, PyObject *Py_UNUSED(unused))
{
    RUN_WITHOUT_GIL(tl_lease_revoke(HANDLE(self)->as_lease));
    Py_RETURN_NONE;
}

static PyObject *poll(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_lease_info info;
    return describe(self, &info) ? PyBool_FromLong(info.state != TL_LEASE_LIVE) : NULL;
}

static tl_status attempt(void *self, int64_t timeout)
{
    return tl_lease_wait(HANDLE(self)->as_lease, timeout);
}

static PyObject *wait(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    return wait_for_handle(self, attempt, "is still live", "revoke", args, count, keywords)
               ? get_field(self, (void *)STATE)
               : NULL;
}

static PyObject *await(PyObject *self)
{
    PyObject *waiting =
        call_python("towline._asyncio", "wait_for_lease", "OO", HANDLE(self)->agent, self);
    PyObject *iterator = waiting ? PyObject_CallMethod(waiting, "__await__", NULL) : NULL;
    Py_XDECREF(waiting);
    return iterator;
}

static PyObject *repr(PyObject *self)
{
    tl_lease_info info;
    tl_status status = WITHOUT_GIL(tl_lease_describe(HANDLE(self)->as_lease, &info, sizeof info));
    if (status)
        return PyUnicode_FromString("<Lease of the parent process>");
    return PyUnicode_FromFormat("<Lease %s: %llu bytes, %llu uses>", states[info.state],
                                (unsigned long long)info.bytes, (unsigned long long)info.uses);
}

static PyMethodDef methods[] = {
    {"renew", renew, METH_O,
     "renew($self, duration, /)\n--\n\nHave it expire `duration` seconds from now. The ticket "
     "stays the same.\n\nRaises LeaseEndedError if it has ended."},
    {"revoke", revoke_lease, METH_NOARGS,
     "revoke($self)\n--\n\nEnd it, without waiting for any peer. The blocks are then safe to "
     "reuse."},
    {"poll", poll, METH_NOARGS,
     "poll($self)\n--\n\nTrue once it has ended, in any way, and the blocks are safe to reuse."},
    {"wait", METHOD(wait), FAST_WITH_KEYWORDS,
     "wait($self, timeout=None)\n--\n\nReturn how it ended: 'used', 'expired' or 'revoked'."},
    {"__enter__", handle_enter, METH_NOARGS},
    {"__exit__", revoke_lease, METH_VARARGS},
    {0}};

static PyGetSetDef attributes[] = {
    {"ticket", get_ticket, NULL, "The bytes that a holder redeems. Keep them secret."},
    {"state", get_field, NULL, "'live', 'used', 'expired' or 'revoked'.", (void *)STATE},
    {"uses", get_field, NULL, "How many transfers have moved all their data.", (void *)USES},
    {"nbytes", get_field, NULL, "The size of its blocks together.", (void *)BYTES},
    {"expires_at", get_field, NULL, "On the clock of time.monotonic(), or None.",
     (void *)EXPIRES_AT},
    {0}};

PyDoc_STRVAR(doc, "Access to some of an agent's blocks, for some time.\n\n"
                  "Dropping it, or leaving a `with` block, revokes it.");

DEFINE_HANDLE_TYPE(lease, "towline.Lease", struct handle, NO_CONSTRUCTOR, {Py_tp_doc, (char *)doc},
                   {Py_tp_repr, repr}, {Py_tp_getset, attributes}, {Py_am_await, await});

/* ---- A ticket's holder calls these, as methods of the lease's owner ---- */

PyObject *ticket_describe(PyObject *owner, PyObject *args)
{
    const char *ticket;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &ticket, &size))
        return NULL;
    tl_ticket_info info;
    tl_status status = WITHOUT_GIL(
        tl_ticket_describe(HANDLE(owner)->as_peer, ticket, (size_t)size, &info, sizeof info));
    if (status)
        return raise_status(status);
    return Py_BuildValue("KNN", (unsigned long long)info.bytes,
                         PyBool_FromLong(!(info.rights & TL_LEASE_WRITE)),
                         info.gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(info.gpu));
}

enum { START, SIZE, STRIDE, COUNT, COLUMNS };

static PyObject *redeem_rows(PyObject *owner, const char *ticket, size_t size,
                             const struct integers columns[COLUMNS], Py_ssize_t rows)
{
    tl_run *runs = PyMem_Calloc((size_t)rows + 1, sizeof *runs);
    if (!runs)
        return PyErr_NoMemory();
    for (Py_ssize_t row = 0; row < rows; row++)
        runs[row] = (tl_run){integers_at(&columns[START], row), integers_at(&columns[SIZE], row),
                             integers_at(&columns[STRIDE], row), integers_at(&columns[COUNT], row)};
    tl_layout *layout = NULL;
    tl_status status = WITHOUT_GIL(
        tl_layout_redeem(HANDLE(owner)->as_peer, ticket, size, runs, (size_t)rows, &layout));
    PyMem_Free(runs);
    return blocks_wrap(HANDLE(owner)->agent, status, layout);
}

PyObject *ticket_redeem(PyObject *owner, PyObject *args)
{
    const char *ticket;
    Py_ssize_t size;
    PyObject *objects[COLUMNS];
    if (!PyArg_ParseTuple(args, "y#OOOO", &ticket, &size, &objects[START], &objects[SIZE],
                          &objects[STRIDE], &objects[COUNT]))
        return NULL;
    struct integers columns[COLUMNS] = {0};
    Py_ssize_t rows = runs_read(objects, COLUMNS, columns);
    PyObject *blocks = rows < 0 ? NULL : redeem_rows(owner, ticket, (size_t)size, columns, rows);
    columns_release(columns, COLUMNS);
    return blocks;
}
