/* Signature Version 4, by aws-c-auth. */
#pragma once

#include "credentials.h"

struct aws_signing {
    const struct credential *credential;
    const char *service, *region;
    bool is_multi_region; /* Signature Version 4A, whose region is a set such as "*" */
};

struct aws_request {
    const char *method, *host;
    const char *target;          /* the path and the query, which are signed as they are sent */
    const struct field *headers; /* those without a value are skipped */
    size_t header_count;
    const char *body; /* or NULL */
    bool has_unsigned_body;
};

/* Adds the request's headers, and those that sign it for the time `now`, to `list`. An anonymous
 * credential signs nothing. False if out of memory. */
bool aws_sign(const struct aws_signing *signing, time_t now, const struct aws_request *request,
              struct curl_slist **list);
