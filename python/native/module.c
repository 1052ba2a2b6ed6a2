#include "native.h"

PyTypeObject *agent_type, *peer_type, *blocks_type, *transfer_type, *lease_type, *queue_type,
    *pin_type, *shared_type, *view_type, *directory_type, *group_type, *pooled_type, *awaiting_type,
    *notification_type;

static PyMethodDef functions[] = {
    {"concat", blocks_concat, METH_O,
     "concat($module, parts, /)\n--\n\nJoin Blocks or Regions of one owner, end to end."},
    {"wait_any", transfer_wait_any, METH_VARARGS},
    {"read_ids", reshard_read_ids, METH_VARARGS},
    {"locate_buffer", buffer_locate, METH_O},
    {"pin_covering", buffer_pin_covering, METH_VARARGS},
    {"forward_log", log_forward, METH_O},
    {"locate_dlpack", dlpack_locate, METH_O},
    {"ep_buffer_size", ep_buffer_size, METH_VARARGS},
    {"describe_gpu", gpu_describe, METH_NOARGS},
    {0}};

static PyStructSequence_Field notification_fields[] = {
    {"sender", "The name of the agent that sent it."}, {"message", "Its bytes."}, {0}};

static PyStructSequence_Desc notification_description = {
    "towline.Notification", "A message from a peer.", notification_fields, 2};

static bool add_type(PyObject *module, PyTypeObject **type, PyType_Spec *spec)
{
    *type = spec ? (PyTypeObject *)PyType_FromSpec(spec)
                 : PyStructSequence_NewType(&notification_description);
    return *type && PyModule_AddType(module, *type) == 0;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "towline._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && add_type(module, &agent_type, &agent_spec) &&
        add_type(module, &peer_type, &peer_spec) && add_type(module, &blocks_type, &blocks_spec) &&
        add_type(module, &transfer_type, &transfer_spec) &&
        add_type(module, &lease_type, &lease_spec) && add_type(module, &queue_type, &queue_spec) &&
        add_type(module, &pin_type, &pin_spec) && add_type(module, &shared_type, &shared_spec) &&
        add_type(module, &view_type, &view_spec) &&
        add_type(module, &directory_type, &directory_spec) &&
        add_type(module, &group_type, &group_spec) &&
        add_type(module, &pooled_type, &pooled_spec) &&
        add_type(module, &awaiting_type, &awaiting_spec) &&
        add_type(module, &notification_type, NULL) &&
        PyModule_AddStringConstant(module, "VERSION", tl_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
