/* Reading a DLPack capsule. It is left unconsumed, so its own destructor lets go of the tensor. */
#include "native.h"

#define FLAG_READ_ONLY 1
#define FLAG_IS_COPY 2

struct dl_versioned {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    struct tensor tensor;
};

static PyObject *request_capsule(PyObject *object)
{
    PyObject *method = PyObject_GetAttrString(object, "__dlpack__");
    PyObject *none = PyTuple_New(0), *keywords = Py_BuildValue("{s:(ii)}", "max_version", 1, 0);
    PyObject *capsule = method && none && keywords ? PyObject_Call(method, none, keywords) : NULL;
    /* The protocol's way to meet a producer from before version 1. */
    if (!capsule && method && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        capsule = PyObject_CallNoArgs(method);
    }
    Py_XDECREF(method);
    Py_XDECREF(none);
    Py_XDECREF(keywords);
    return capsule;
}

PyObject *dlpack_export(PyObject *object, struct tensor *tensor, bool *read_only)
{
    PyObject *capsule = request_capsule(object);
    if (!capsule)
        return NULL;
    const struct dl_versioned *versioned = NULL;
    const struct tensor *described = NULL;
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    else if (PyCapsule_IsValid(capsule, "dltensor"))
        described = PyCapsule_GetPointer(capsule, "dltensor");
    if (versioned && versioned->major == 1 && !(versioned->flags & FLAG_IS_COPY))
        described = &versioned->tensor;
    if (!described || described->bits * described->lanes % 8) {
        Py_DECREF(capsule);
        return raise_as(TL_ERR_UNSUPPORTED,
                        "this %R does not export its own memory, in whole bytes, through DLPack 1",
                        Py_TYPE(object));
    }
    *tensor = *described;
    *read_only = versioned && (versioned->flags & FLAG_READ_ONLY);
    return capsule;
}

/* dlpack_export(), for memory that can be registered. `gpu` gets a new reference: None, or a
 * number. */
static PyObject *export_memory(PyObject *object, struct tensor *tensor, bool *read_only,
                               PyObject **gpu)
{
    PyObject *capsule = dlpack_export(object, tensor, read_only);
    if (!capsule)
        return NULL;
    int type = tensor->device_type;
    bool is_host = type == DLPACK_CPU || type == DLPACK_CUDA_HOST || type == DLPACK_ROCM_HOST;
    if (!is_host && type != DLPACK_CUDA && type != DLPACK_ROCM && type != DLPACK_CUDA_MANAGED) {
        Py_DECREF(capsule);
        return raise_as(TL_ERR_UNSUPPORTED,
                        "this %R is on a device of DLPack's type %d, not the host, CUDA or ROCm",
                        Py_TYPE(object), type);
    }
    *gpu = is_host ? Py_NewRef(Py_None) : PyLong_FromLong(tensor->device_id);
    return capsule;
}

static unsigned long long address_of(const struct tensor *tensor)
{
    return (uintptr_t)tensor->data + tensor->byte_offset;
}

PyObject *dlpack_locate(PyObject *Py_UNUSED(module), PyObject *object)
{
    struct tensor tensor;
    bool read_only;
    PyObject *gpu, *capsule = export_memory(object, &tensor, &read_only, &gpu);
    if (!capsule)
        return NULL;
    int64_t items = 1;
    bool is_contiguous = true;
    for (int axis = tensor.dimensions - 1; axis >= 0; axis--) {
        is_contiguous &=
            !tensor.strides || tensor.shape[axis] == 1 || tensor.strides[axis] == items;
        items *= tensor.shape[axis];
    }
    return Py_BuildValue("NKLNNN", capsule, address_of(&tensor),
                         (long long)items * ITEM_SIZE(tensor), PyBool_FromLong(read_only),
                         PyBool_FromLong(is_contiguous || !items), gpu);
}

static PyObject *tuple_of(const int64_t *numbers, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number))
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *dlpack_describe(PyObject *Py_UNUSED(module), PyObject *object)
{
    struct tensor tensor;
    bool read_only;
    PyObject *gpu, *capsule = export_memory(object, &tensor, &read_only, &gpu);
    if (!capsule)
        return NULL;
    return Py_BuildValue(
        "NKNN(iii)NN", capsule, address_of(&tensor), PyBool_FromLong(read_only), gpu,
        tensor.type_code, tensor.bits, tensor.lanes, tuple_of(tensor.shape, tensor.dimensions),
        tensor.strides ? tuple_of(tensor.strides, tensor.dimensions) : Py_NewRef(Py_None));
}
