/* A transfer as a coroutine. Whatever exception ends the wait passes through here and cancels the
 * transfer, so that its memory is safe to reuse. Python code could itself be interrupted.
 *
 * A Transfer has a coroutine's methods of its own, so asyncio makes a task of it directly, and that
 * task reaches it even if it is cancelled before its first step. A step keeps no state, so several
 * tasks may wait for one transfer.
 */
#include "native.h"

/* send() and throw() are methods of a transfer, and also of what its __await__ gives. */
#define TRANSFER_OF(self) (Py_TYPE(self) == awaiting_type ? HANDLE(self)->agent : (self))

PyObject *awaiting_send(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *transfer = TRANSFER_OF(self);
    tl_status status = transfer_poll(transfer);
    if (status < 0)
        return raise_status(status);
    if (status == TL_OK) {
        PyErr_SetObject(PyExc_StopIteration, transfer);
        return NULL;
    }
    PyObject *future =
        call_python("towline._asyncio", "step", "OO", HANDLE(transfer)->agent, transfer);
    return future ?: transfer_abort(transfer);
}

PyObject *awaiting_throw(PyObject *self, PyObject *args)
{
    PyObject *transfer = TRANSFER_OF(self), *error, *value = Py_None, *traceback;
    if (!PyArg_UnpackTuple(args, "throw", 1, 3, &error, &value, &traceback))
        return transfer_abort(transfer);
    if (PyExceptionInstance_Check(error))
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    else
        PyErr_SetObject(error, value);
    return transfer_abort(transfer);
}

/* ---- What __await__ gives: a handle whose `agent` is the transfer ---- */

PyObject *awaiting_begin(PyObject *transfer)
{
    return handle_new(awaiting_type, transfer) ?: transfer_abort(transfer);
}

static PyObject *next(PyObject *self)
{
    return awaiting_send(self, NULL);
}

static PyObject *close_early(PyObject *self, PyObject *unused)
{
    return transfer_cancel(HANDLE(self)->agent, unused);
}

static PyMethodDef methods[] = {{"send", awaiting_send, METH_O},
                                {"throw", awaiting_throw, METH_VARARGS},
                                {"close", close_early, METH_NOARGS},
                                {0}};

DEFINE_TYPE(awaiting, "towline._native.Awaiting", struct handle,
            Py_TPFLAGS_HAVE_GC | NO_CONSTRUCTOR, {Py_tp_dealloc, handle_free},
            {Py_tp_traverse, handle_traverse}, {Py_tp_iter, PyObject_SelfIter},
            {Py_tp_iternext, next}, {Py_tp_methods, methods});
