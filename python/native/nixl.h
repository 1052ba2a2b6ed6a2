/* The extension's side of the nixl package: arguments and errors for the core in compat/core. */
#pragma once

#include "background.h"
#include "core/core.h"

#define MOST_BACKENDS 16

/* A towline.Agent whose handle is the core's engine, once that has started. */
struct nixl_agent {
    struct agent agent;
    nx_agent *core;
};

#define CORE(object) (((struct nixl_agent *)(object))->core)

/* ---- nixl_support.c ---- */

/* Raises NIXL's exception for an error, unless one is being raised already. */
bool nixl_succeeded(nx_status status);
/* Like nixl_succeeded(), and first logs the core's warnings. */
PyObject *nixl_none_or_raise(nx_status status);
void nixl_log(tl_log_level level, const char *message);

/* A converter for PyArg_ParseTuple, from str, bytes or a bytearray to a `const char *` that lasts
 * for the call. */
int parse_name(PyObject *text, void *result);

struct backend_list {
    const nx_backend *at[MOST_BACKENDS];
    size_t count;
};

#define BACKENDS(list) ((nx_backends){(list).at, (list).count})

/* A converter for PyArg_ParseTuple, from a sequence of handles to a backend_list. */
int parse_backends(PyObject *handles, void *result);

/* A list's rows and texts, which `owner` keeps alive and unchanged. */
struct held_descs {
    nx_descs descs;
    PyObject *owner;
};

/* A converter, from (memory type, words, words in a row, a tuple of bytes or None) to a held_descs
 * whose owner the caller releases. */
int parse_descs(PyObject *fields, void *result);

/* ---- nixl_agent.c ---- */

/* Starts the engine if need be. The GIL is kept, because that reads os.environ. */
bool nixl_agent_start(PyObject *self);

/* ---- nixl_requests.c: methods of a NIXL agent ---- */

plain_method nixl_prepare_list, nixl_create_request;
PyObject *nixl_make_request(PyObject *agent, PyObject *const *args, Py_ssize_t count);
