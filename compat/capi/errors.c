/* The C API's status codes, which are fewer than the core's. */
#include "front.h"

#include <stdio.h>

nixl_capi_status_t outcome(nx_status status)
{
    if (status >= NX_SUCCESS)
        return status == NX_SUCCESS ? NIXL_CAPI_SUCCESS : NIXL_CAPI_IN_PROG;
    switch (nx_report(status)) {
    case NX_ERR_INVALID_PARAM:
        return NIXL_CAPI_ERROR_INVALID_PARAM;
    case NX_ERR_NOT_FOUND:
        return NIXL_CAPI_ERROR_NOT_FOUND;
    case NX_ERR_NO_TELEMETRY:
        return NIXL_CAPI_ERROR_NO_TELEMETRY;
    default:
        return NIXL_CAPI_ERROR_BACKEND;
    }
}

nixl_capi_status_t coarse_outcome(nx_status status)
{
    return nx_report(status) == NX_SUCCESS ? NIXL_CAPI_SUCCESS : NIXL_CAPI_ERROR_BACKEND;
}

void report_unmet(const char *function, const char *condition)
{
    char reason[256];
    snprintf(reason, sizeof reason, "%s: an argument is null or out of range; it needs `%s`",
             function, condition);
    nx_refuse(NX_ERR_INVALID_PARAM, reason);
}
