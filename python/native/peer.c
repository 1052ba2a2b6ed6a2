/* The handle inside a towline.Peer or Region: the owner of some memory, which may be the agent. */
#include "native.h"

#include "transfer/peer.h"

PyObject *peer_wrap(PyObject *agent, tl_peer *peer)
{
    PyObject *self = handle_new(peer_type, agent);
    if (self)
        HANDLE(self)->as_peer = peer;
    else
        tl_peer_release(peer);
    return self;
}

PyObject *peer_wrap_self(PyObject *agent, PyObject *Py_UNUSED(unused))
{
    tl_peer *own = tl_agent_self(HANDLE(agent)->as_agent);
    return peer_wrap(agent, own ? peer_hold(own) : NULL);
}

static void dealloc(PyObject *self)
{
    tl_peer_release(HANDLE(self)->as_peer);
    handle_free(self);
}

static PyObject *identify(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tl_peer *peer = HANDLE(self)->as_peer;
    bool is_self = peer == tl_agent_self(HANDLE(HANDLE(self)->agent)->as_agent);
    return Py_BuildValue("NNN", text_from(tl_peer_name(peer)), PyLong_FromVoidPtr(peer),
                         PyBool_FromLong(is_self));
}

static PyObject *describe(PyObject *self, PyObject *Py_UNUSED(unused))
{
    static const char *const states[] = {"idle", "connecting", "connected", "lost", "removed"};
    tl_peer_info info;
    tl_status status = WITHOUT_GIL(tl_peer_describe(HANDLE(self)->as_peer, &info, sizeof info));
    if (status)
        return raise_status(status);
    return Py_BuildValue("szNN", states[info.state], info.transport, text_from(info.address),
                         text_from(info.explanation));
}

static PyObject *remove_peer(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return none_or_raise(WITHOUT_GIL(tl_peer_remove(HANDLE(self)->as_peer)));
}

PyObject *region_tuple(const void *region_info)
{
    const tl_region_info *info = region_info;
    int gpu = TL_REGION_GPU(info->flags);
    return Py_BuildValue("KKKNNN", (unsigned long long)info->id, (unsigned long long)info->address,
                         (unsigned long long)info->size,
                         PyBool_FromLong(info->flags & TL_REGION_READ_ONLY),
                         text_from(*info->name ? info->name : NULL),
                         gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(gpu));
}

static PyObject *find_region(PyObject *self, PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    tl_region_info info;
    tl_status status = WITHOUT_GIL(tl_region_find(HANDLE(self)->as_peer, name, &info, sizeof info));
    return status ? raise_status(status) : region_tuple(&info);
}

DEFINE_LISTING(peer_list_regions, tl_region_list, tl_region_info, region_tuple)

static PyObject *layout(PyObject *self, PyObject *args)
{
    enum { COLUMNS = 5 };
    PyObject *objects[COLUMNS], *blocks = NULL;
    if (!PyArg_ParseTuple(args, "OOOOO", &objects[0], &objects[1], &objects[2], &objects[3],
                          &objects[4]))
        return NULL;
    struct integers read[COLUMNS] = {0};
    Py_ssize_t rows = runs_read(objects, COLUMNS, read);
    if (rows >= 0) {
        tl_run_columns columns = {{read[0].first, read[0].step},
                                  {read[1].first, read[1].step},
                                  {read[2].first, read[2].step},
                                  {read[3].first, read[3].step},
                                  {read[4].first, read[4].step}};
        tl_layout *made = NULL;
        tl_status status = WITHOUT_GIL(
            tl_layout_from_columns(HANDLE(self)->as_peer, &columns, (size_t)rows, &made));
        blocks = blocks_wrap(HANDLE(self)->agent, status, made);
    }
    columns_release(read, COLUMNS);
    return blocks;
}

static PyObject *send_message(PyObject *self, PyObject *object, tl_transfer **transfer)
{
    Py_buffer message;
    if (!message_from(object, &message))
        return NULL;
    tl_status status =
        WITHOUT_GIL(tl_notify(HANDLE(self)->as_peer, message.buf, (size_t)message.len, transfer));
    PyObject *result =
        status || !transfer ? none_or_raise(status) : transfer_wrap(HANDLE(self)->agent, *transfer);
    PyBuffer_Release(&message);
    return result;
}

static PyObject *notify(PyObject *self, PyObject *message)
{
    return send_message(self, message, NULL);
}

static PyObject *deliver(PyObject *self, PyObject *message)
{
    tl_transfer *transfer = NULL;
    return send_message(self, message, &transfer);
}

static PyMethodDef methods[] = {{"identify", identify, METH_NOARGS},
                                {"describe", describe, METH_NOARGS},
                                {"remove", remove_peer, METH_NOARGS},
                                {"find_region", find_region, METH_VARARGS},
                                {"list_regions", peer_list_regions, METH_NOARGS},
                                {"layout", layout, METH_VARARGS},
                                {"describe_ticket", ticket_describe, METH_VARARGS},
                                {"redeem", ticket_redeem, METH_VARARGS},
                                {"register_item", store_register, METH_VARARGS},
                                {"deregister_item", store_deregister, METH_O},
                                {"close_store", store_remove, METH_NOARGS},
                                {"query", store_query, METH_O},
                                {"notify", notify, METH_O},
                                {"deliver", deliver, METH_O},
                                {0}};

static PyMemberDef members[] = {{"agent", T_OBJECT, offsetof(struct handle, agent), READONLY}, {0}};

DEFINE_HANDLE_TYPE(peer, "towline._native.Owner", struct handle, NO_CONSTRUCTOR,
                   {Py_tp_members, members});
