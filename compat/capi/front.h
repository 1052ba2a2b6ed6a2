/* What the files of the C front share: the form of errors, and the handles that cross files.
 *
 * An agent's handle is the core's agent, and a view's handle is the core's view.
 */
#pragma once

#include "array.h"
#include "core/core.h"
#include "nixl_capi.h"

#include <stdlib.h>
#include <string.h>

/* ---- Errors ---- */

/* The C API's code for a status of the core's. Each of these reports a failure. */
nixl_capi_status_t outcome(nx_status status);

/* For the calls that, in NIXL, give NIXL_CAPI_ERROR_BACKEND whatever went wrong. */
nixl_capi_status_t coarse_outcome(nx_status status);

void report_unmet(const char *function, const char *condition);

static inline nixl_capi_status_t out_of_memory(void)
{
    nx_refuse(NX_ERR_BACKEND, "out of memory");
    return NIXL_CAPI_ERROR_BACKEND;
}

/* Returns from the calling function unless its arguments meet the condition. */
#define REQUIRE(condition)                        \
    do {                                          \
        if (!(condition)) {                       \
            report_unmet(__func__, #condition);   \
            return NIXL_CAPI_ERROR_INVALID_PARAM; \
        }                                         \
    } while (0)

/* ---- Bytes that a container owns ---- */

/* Frees what `text` held. On failure `text` is unchanged. `bytes` may be NULL if `size` is 0. */
static inline bool text_assign(nx_text *text, const void *bytes, size_t size)
{
    char *copy = malloc(size ? size : 1);
    if (!copy)
        return false;
    if (size)
        memcpy(copy, bytes, size);
    free((void *)text->bytes);
    *text = (nx_text){copy, size};
    return true;
}

/* ---- Handles ---- */

static inline nx_agent *core_of(nixl_capi_agent_t agent)
{
    return (nx_agent *)agent;
}

struct nixl_capi_backend_s {
    const nx_backend *backend;
};

struct nixl_capi_params_s {
    struct array options; /* of tl_option, which own their strings */
};

/* NULL if there is no memory. */
nixl_capi_params_t params_copy(const tl_option *options, size_t count);

struct nixl_capi_opt_args_s {
    struct array backends; /* of const nx_backend * */
    nx_text notification, custom_param;
    bool has_notification, skips_merge;
    char *host;
    int port;
};

/* These two accept NULL. */
nx_backends backends_of(nixl_capi_opt_args_t args);
nx_place place_of(nixl_capi_opt_args_t args);

struct dlist {
    nixl_capi_mem_type_t memory;
    bool has_texts; /* whether an nx_text, which the list owns, follows each nx_desc */
    struct array rows;
};

struct nixl_capi_xfer_dlist_s {
    struct dlist list;
};

struct nixl_capi_reg_dlist_s {
    struct dlist list;
};

struct nixl_capi_remote_dlist_s {
    struct dlist list;
};

/* Borrows the list's rows. */
nx_descs descs_of(const struct dlist *list);
