/* An agent's calls that register memory.
 *
 * A signal's handler can raise between any two bytecodes, so a region and the object that owns its
 * memory are tied together, and parted, within one call here. For the same reason the new ids go
 * into a list that the caller already holds: a result would be lost with the exception.
 */
#include "background.h"

static void forget(PyObject *dict, PyObject *id)
{
    if (PyDict_Contains(dict, id) && PyDict_DelItem(dict, id))
        PyErr_Clear();
}

/* See close_before_finalisers(). An object that the collector does not track outlives the agent. */
static bool watch(PyObject *agent, PyObject *id, PyObject *owner)
{
    if (!PyObject_GC_IsTracked(owner))
        return true;
    PyObject *reference = PyWeakref_NewRef(owner, AGENT(agent)->on_death);
    if (!reference &&
        PyErr_ExceptionMatches(PyExc_TypeError)) { /* the type has no weak references */
        PyErr_Clear();
        return true;
    }
    bool ok = reference && !PyDict_SetItem(AGENT(agent)->references, id, reference);
    Py_XDECREF(reference);
    return ok;
}

static tl_status run_deregister(void *agent, tl_region_id region)
{
    return tl_deregister(agent, region);
}

/* The memory stays kept until a later call if a frozen peer has mapped it, or after an interrupt.
 */
static tl_status deregister(PyObject *agent, PyObject *id, bool is_quick)
{
    tl_status status =
        background_run_on(agent, run_deregister, PyLong_AsUnsignedLongLongMask(id), is_quick);
    if (status != TL_ERR_BUSY && status != TL_PENDING) {
        forget(AGENT(agent)->references, id);
        forget(AGENT(agent)->kept, id);
    }
    return status;
}

PyObject *registration_add(PyObject *agent, PyObject *args)
{
    unsigned long long address, size;
    unsigned flags;
    const char *name;
    PyObject *keep, *owner, *made;
    if (!PyArg_ParseTuple(args, "KKIzOOO!", &address, &size, &flags, &name, &keep, &owner,
                          &PyList_Type, &made))
        return NULL;
    tl_agent *own = HANDLE(agent)->as_agent;
    tl_region_id region;
    tl_status status =
        WITHOUT_GIL(tl_register(own, (void *)(uintptr_t)address, size, flags, name, &region));
    if (status)
        return raise_status(status);
    PyObject *id = PyLong_FromUnsignedLongLong(region);
    bool ok = id && !PyList_Append(made, id) && watch(agent, id, owner) &&
              (keep == Py_None || !PyDict_SetItem(AGENT(agent)->kept, id, keep));
    Py_XDECREF(id);
    if (ok)
        Py_RETURN_NONE;
    RUN_WITHOUT_GIL(tl_deregister(own, region));
    return NULL;
}

/* The table holds uint64 values: all the addresses, then the sizes, then the ids. */
static PyObject *register_columns(PyObject *agent, const struct integers columns[2],
                                  Py_ssize_t rows, uint32_t flags, PyObject *made)
{
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, 3 * rows * (Py_ssize_t)sizeof(uint64_t));
    if (!bytes)
        return NULL;
    uint64_t *table = (uint64_t *)PyByteArray_AsString(bytes);
    for (Py_ssize_t row = 0; row < rows; row++) {
        table[row] = integers_at(&columns[0], row);
        table[rows + row] = integers_at(&columns[1], row);
        table[2 * rows + row] = 0;
    }
    int failed = PyList_Append(made, bytes);
    Py_DECREF(bytes);
    if (failed)
        return NULL;
    tl_status status = WITHOUT_GIL(tl_register_many(HANDLE(agent)->as_agent, table, table + rows,
                                                    (size_t)rows, flags, table + 2 * rows));
    if (status)
        memset(table + 2 * rows, 0, (size_t)rows * sizeof *table);
    return none_or_raise(status);
}

PyObject *registration_add_many(PyObject *agent, PyObject *args)
{
    static const struct limit regions = {TL_MAX_REGIONS, "an agent", "regions"};
    PyObject *objects[2], *made;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "OOIO!", &objects[0], &objects[1], &flags, &PyList_Type, &made))
        return NULL;
    struct integers columns[2] = {0};
    Py_ssize_t rows = columns_read(objects, 2, &regions, columns, -1);
    PyObject *result = rows < 0 ? NULL : register_columns(agent, columns, rows, flags, made);
    columns_release(columns, 2);
    return result;
}

static void deregister_table(tl_agent *agent, const uint64_t *table, size_t rows)
{
    for (size_t row = 0; row < rows && table[2 * rows + row]; row++)
        tl_deregister(agent, table[2 * rows + row]);
}

PyObject *registration_undo(PyObject *agent, PyObject *made)
{
    PyObject *entry = PyList_Size(made) > 0 ? PyList_GetItem(made, 0) : NULL;
    if (entry && PyByteArray_Check(entry)) {
        const uint64_t *table = (uint64_t *)PyByteArray_AsString(entry);
        size_t rows = (size_t)PyByteArray_Size(entry) / (3 * sizeof *table);
        RUN_WITHOUT_GIL(deregister_table(HANDLE(agent)->as_agent, table, rows));
    } else if (entry) {
        deregister(agent, entry, true);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *registration_remove(PyObject *agent, PyObject *id)
{
    return none_or_raise(deregister(agent, id, !agent_may_hang(agent)));
}
