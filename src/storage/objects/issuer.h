/* A fetch's request to a service that issues credentials, such as STS or a metadata service. */
#pragma once

#include "aws_sign.h"
#include "credentials.h"

#define MAX_ISSUER_HEADERS 8

struct issuer {
    const char *name; /* for messages, such as "STS" */
    struct address address;
    bool is_local;   /* on this host or its link, so no proxy is used and connecting is brief */
    int64_t timeout; /* of an attempt; 0 for the store's */
};

struct issuer_request {
    const char *method;
    const char *target; /* the path below the issuer's own, and the query */
    struct field headers[MAX_ISSUER_HEADERS];
    const char *body;                  /* or NULL */
    const struct aws_signing *signing; /* or NULL */
};

struct issuer_reply {
    long status;       /* 0 if no whole reply came */
    bool is_unreached; /* no connection was made */
    struct string body;
};

/* Makes a few attempts, and succeeds on a 200. Free the reply's body either way. Of a server's
 * words, only its error code reaches the message. */
tl_status issuer_ask(const struct issuer *issuer, struct fetch *fetch,
                     const struct issuer_request *request, struct issuer_reply *reply);
