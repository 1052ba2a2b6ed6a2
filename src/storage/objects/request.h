/* A request, attempted until it has a final answer. */
#pragma once

#include "http.h"

/* After any result, the connection's reply is that of the last attempt. */
tl_status request_run(struct worker *worker, tl_job *job, struct request *request);

/* FAIL, with the object's name in front. */
#define FAIL_OBJECT(status, store, key, ...) \
    (error_set(__VA_ARGS__), error_name_object(store, key), (status))

void error_name_object(const struct store *store, const char *key);
