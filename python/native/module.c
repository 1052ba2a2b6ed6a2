#include "background.h"
#include "nixl.h"

PyTypeObject *notification_type;

static PyMethodDef functions[] = {
    {"concat", blocks_concat, METH_O,
     "concat($module, parts, /)\n--\n\nJoin Blocks or Regions of one owner, end to end."},
    {"wait_any", transfer_wait_any, METH_VARARGS},
    {"read_ids", reshard_read_ids, METH_VARARGS},
    {"locate_buffer", buffer_locate, METH_O},
    {"pin_covering", buffer_pin_covering, METH_VARARGS},
    {"cancel_on", background_cancel_on, METH_O},
    {"forward_log", log_forward, METH_O},
    {"locate_dlpack", dlpack_locate, METH_O},
    {"describe_dlpack", dlpack_describe, METH_O},
    {"weights_dtypes", weights_dtypes, METH_NOARGS},
    {"ep_buffer_size", ep_buffer_size, METH_VARARGS},
    {"describe_gpu", gpu_describe, METH_NOARGS},
    {"nixl_serialize", nixl_serialize, METH_VARARGS},
    {"nixl_deserialize", nixl_deserialize, METH_O},
    {"nixl_plugin_names", nixl_plugin_names, METH_NOARGS},
    {"nixl_describe_plugin", nixl_describe_plugin, METH_VARARGS},
    {"nixl_agent_options", nixl_agent_options, METH_VARARGS},
    {"nixl_open_etcd", nixl_open_etcd, METH_VARARGS},
    {0}};

static PyStructSequence_Field notification_fields[] = {
    {"sender", "The name of the agent that sent it."}, {"message", "Its bytes."}, {0}};

static PyStructSequence_Desc notification_description = {
    "towline.Notification", "A message from a peer.", notification_fields, 2};

static bool add_type(PyObject *module, PyTypeObject **type, void *made)
{
    return (*type = made) && PyModule_AddType(module, *type) == 0;
}

#define ADD(stem) add_type(module, &stem##_type, PyType_FromSpec(&stem##_spec))
#define DERIVE(stem, base) \
    add_type(module, &stem##_type, PyType_FromSpecWithBases(&stem##_spec, (PyObject *)base##_type))

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "towline._native",
                                     .m_size = -1, .m_methods = functions};
    nx_log_set_callback(nixl_log);
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && ADD(agent) && ADD(peer) && ADD(blocks) && ADD(transfer) && ADD(lease) &&
        ADD(queue) && ADD(pin) && ADD(shared) && ADD(view) && ADD(directory) && ADD(group) &&
        ADD(pooled) && ADD(awaiting) && ADD(model) && ADD(update) && ADD(pull) &&
        DERIVE(nixl_agent, agent) && ADD(nixl_list) && DERIVE(nixl_request, transfer) &&
        add_type(module, &notification_type, PyStructSequence_NewType(&notification_description)) &&
        PyModule_AddStringConstant(module, "VERSION", tl_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
