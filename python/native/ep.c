/* The handle behind towline.ep.Group. Arrays and streams come as addresses, already checked. */
#include "native.h"

static tl_ep *group_of(PyObject *self)
{
    return HANDLE(self)->as_group;
}

/* Converters for PyArg_ParseTuple. */

static int address(PyObject *number, void *pointer)
{
    void *value = PyLong_AsVoidPtr(number);
    memcpy(pointer, &value, sizeof value);
    return value || !PyErr_Occurred();
}

static int routing(PyObject *fields, void *result)
{
    tl_ep_routing *routing = result;
    return PyArg_ParseTuple(fields, "O&iii", address, &routing->experts, &routing->type,
                            &routing->tokens, &routing->top_k);
}

static int handle(PyObject *fields, void *result)
{
    tl_ep_handle *handle = result;
    return PyArg_ParseTuple(fields, "iiiO&O&", &handle->ranks, &handle->max_tokens, &handle->hidden,
                            address, &handle->sources, address, &handle->ranges);
}

static int plan(PyObject *fields, void *result)
{
    tl_ep_plan *plan = result;
    return PyArg_ParseTuple(fields, "iiO&|O&O&", &plan->tokens, &plan->experts, address,
                            &plan->is_in_rank, address, &plan->per_rank, address,
                            &plan->per_expert);
}

static int bulk_handle(PyObject *fields, void *result)
{
    tl_ep_bulk_handle *handle = result;
    return PyArg_ParseTuple(fields, "iiO&O&", &handle->rows, &handle->most_tokens, address,
                            &handle->ends, address, &handle->sources);
}

/* A call that a signal's handler has cut short may still succeed. */
static PyObject *outcome(tl_status status)
{
    return PyErr_Occurred() ? NULL : none_or_raise(status);
}

/* Raises any misuse that earlier calls' kernels have found, instead of making the call. */
#define CHECKED(call) (tl_ep_check_misuse(group_of(self)) ?: (call))

/* ---- The group ---- */

PyObject *ep_buffer_size(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ranks, experts, max_tokens, hidden, top_k;
    uint64_t size;
    if (!PyArg_ParseTuple(args, "iiiii", &ranks, &experts, &max_tokens, &hidden, &top_k))
        return NULL;
    tl_status status = tl_ep_buffer_size(ranks, experts, max_tokens, hidden, top_k, &size);
    return status ? raise_status(status) : PyLong_FromUnsignedLongLong(size);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *agent, *seconds;
    long long size;
    tl_ep_config config = {.is_interrupted = handler_raised};
    if (!PyArg_ParseTuple(args, "O!iiiILOpi", agent_type, &agent, &config.rank, &config.ranks,
                          &config.experts, &config.memory, &size, &seconds,
                          &config.allow_missing_ranks, &config.threads) ||
        !parse_timeout(seconds, &config.timeout))
        return NULL;
    config.buffer_size = size < 0 ? 0 : (uint64_t)size;
    PyObject *self = handle_new(type, agent);
    if (!self)
        return NULL;
    return object_or_raise(self, WITHOUT_GIL(tl_ep_create(HANDLE(agent)->as_agent, &config,
                                                          sizeof config, &HANDLE(self)->as_group)));
}

DEFINE_DEALLOC(tl_ep_release)

static PyObject *close_group(PyObject *self, PyObject *Py_UNUSED(unused))
{
    RUN_WITHOUT_GIL(tl_ep_close(group_of(self)));
    return outcome(TL_OK);
}

/* Takes a tuple of (rank, peer or None). */
static PyObject *connect_ranks(PyObject *self, PyObject *args)
{
    static const struct limit most = {TL_EP_MAX_RANKS, "a group", "ranks"};
    PyObject *members, *peer;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &members, parse_patience, &patience) ||
        !limit_check(&most, (uint64_t)PyTuple_Size(members)))
        return NULL;
    size_t count = (size_t)PyTuple_Size(members);
    int ranks[TL_EP_MAX_RANKS];
    tl_peer *peers[TL_EP_MAX_RANKS];
    for (size_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(members, (Py_ssize_t)i), "iO", &ranks[i], &peer))
            return NULL;
        peers[i] = PyObject_TypeCheck(peer, peer_type) ? HANDLE(peer)->as_peer : NULL;
    }
    return outcome(WITHOUT_GIL(tl_ep_connect(group_of(self), ranks, peers, count, &patience)));
}

static PyObject *disconnect(PyObject *self, PyObject *args)
{
    int rank;
    void *stream;
    if (!PyArg_ParseTuple(args, "iO&", &rank, address, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(tl_ep_disconnect(group_of(self), rank, stream)));
}

static PyObject *set_masked(PyObject *self, PyObject *args)
{
    int rank, is_masked;
    void *stream;
    if (!PyArg_ParseTuple(args, "ipO&", &rank, &is_masked, address, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(tl_ep_set_masked(group_of(self), rank, is_masked, stream)));
}

static PyObject *write_mask(PyObject *self, PyObject *args)
{
    void *mask, *stream;
    if (!PyArg_ParseTuple(args, "O&O&", address, &mask, address, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(tl_ep_write_mask(group_of(self), mask, stream)));
}

static PyObject *describe_rank(PyObject *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank))
        return NULL;
    tl_ep_rank_info info;
    tl_status status = WITHOUT_GIL(tl_ep_describe_rank(group_of(self), rank, &info, sizeof info));
    return status ? raise_status(status) : Py_BuildValue("iz", info.state, info.transport);
}

static PyObject *span(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(tl_ep_span(group_of(self)));
}

/* ---- Calls ---- */

static PyObject *dispatch(PyObject *self, PyObject *args)
{
    tl_ep_dispatch_args call;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&iIO&O&O&O&O&O&O&", address, &call.tokens, routing,
                          &call.routing, &call.format, &call.flags, handle, &call.handle, address,
                          &call.rows, address, &call.scales, address, &call.counts, address,
                          &call.totals, address, &call.waits, address, &stream))
        return NULL;
    return outcome(
        WITHOUT_GIL(CHECKED(tl_ep_dispatch(group_of(self), &call, sizeof call, stream))));
}

static PyObject *combine(PyObject *self, PyObject *args)
{
    tl_ep_combine_args call;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&KO&O&IO&O&O&O&", address, &call.rows, &call.row_stride, routing,
                          &call.routing, address, &call.weights, &call.flags, handle, &call.handle,
                          address, &call.sums, address, &call.waits, address, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(CHECKED(tl_ep_combine(group_of(self), &call, sizeof call, stream))));
}

static PyObject *receive(PyObject *self, PyObject *number)
{
    void *stream;
    if (!address(number, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(tl_ep_receive(group_of(self), stream)));
}

static PyObject *barrier(PyObject *self, PyObject *number)
{
    void *stream;
    if (!address(number, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(CHECKED(tl_ep_barrier(group_of(self), stream))));
}

static PyObject *check(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return outcome(WITHOUT_GIL(tl_ep_check(group_of(self))));
}

static PyObject *make_plan(PyObject *self, PyObject *args)
{
    tl_ep_routing picks;
    tl_ep_plan made = {0};
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&O&", routing, &picks, plan, &made, address, &stream))
        return NULL;
    return outcome(WITHOUT_GIL(CHECKED(tl_ep_make_plan(group_of(self), &picks, &made, stream))));
}

static PyObject *bulk_count(PyObject *self, PyObject *args)
{
    tl_ep_plan given = {0};
    tl_ep_bulk_handle counted = {0};
    int32_t per_expert[TL_EP_MAX_EXPERTS];
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&O&", plan, &given, address, &counted.ends, address, &stream))
        return NULL;
    tl_status status =
        WITHOUT_GIL(tl_ep_bulk_count(group_of(self), &given, &counted, per_expert, stream));
    if (status)
        return outcome(status);
    return Py_BuildValue("iiy#", counted.rows, counted.most_tokens, per_expert,
                         given.experts * (Py_ssize_t)sizeof *per_expert);
}

static PyObject *bulk_dispatch(PyObject *self, PyObject *args)
{
    tl_ep_bulk_dispatch_args call = {0};
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&O&KO&(O&iLLO&)(O&O&O&O&)O&", plan, &call.plan, bulk_handle,
                          &call.handle, address, &call.tokens, &call.row_size, address, &call.rows,
                          address, &call.scales, &call.scales_per_token, &call.token_stride,
                          &call.scale_stride, address, &call.row_scales, routing, &call.routing,
                          address, &call.weights, address, &call.row_experts, address,
                          &call.row_weights, address, &stream))
        return NULL;
    return outcome(
        WITHOUT_GIL(CHECKED(tl_ep_bulk_dispatch(group_of(self), &call, sizeof call, stream))));
}

static PyObject *bulk_combine(PyObject *self, PyObject *args)
{
    tl_ep_bulk_combine_args call = {0};
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&O&i(O&O&)O&(O&iO&)O&", plan, &call.plan, bulk_handle,
                          &call.handle, address, &call.rows, &call.hidden, address, &call.biases[0],
                          address, &call.biases[1], address, &call.sums, address, &call.row_weights,
                          &call.top_k, address, &call.weights, address, &stream))
        return NULL;
    return outcome(
        WITHOUT_GIL(CHECKED(tl_ep_bulk_combine(group_of(self), &call, sizeof call, stream))));
}

static PyMethodDef methods[] = {{"close", close_group, METH_NOARGS},
                                {"connect", connect_ranks, METH_VARARGS},
                                {"disconnect", disconnect, METH_VARARGS},
                                {"set_masked", set_masked, METH_VARARGS},
                                {"write_mask", write_mask, METH_VARARGS},
                                {"describe_rank", describe_rank, METH_VARARGS},
                                {"span", span, METH_NOARGS},
                                {"dispatch", dispatch, METH_VARARGS},
                                {"combine", combine, METH_VARARGS},
                                {"receive", receive, METH_O},
                                {"barrier", barrier, METH_O},
                                {"check", check, METH_NOARGS},
                                {"make_plan", make_plan, METH_VARARGS},
                                {"bulk_count", bulk_count, METH_VARARGS},
                                {"bulk_dispatch", bulk_dispatch, METH_VARARGS},
                                {"bulk_combine", bulk_combine, METH_VARARGS},
                                {0}};

DEFINE_HANDLE_TYPE(group, "towline._native.Group", struct handle, 0, {Py_tp_new, create});
