/* A worker's requests: request.c retries them, and http.c makes each attempt. */
#pragma once

#include "platform/curl/http_client.h"
#include "platform/util.h"
#include "service.h"

#include <string.h>

#define MAX_TAG 256

struct request {
    const char *method, *key;
    struct field query[2]; /* sorted by name, as both signatures want */
    struct field header;   /* in lower case; each signer has one place for it in its order */
    /* The header that carries an upload's checksum, announces an upload's or asks for a download's.
     * It is dropped if the server refuses it. */
    struct field checksum;
    const char *xml; /* a body */
    const tl_extent *upload, *download;
    struct draft *publishes; /* the draft that it would make visible, or NULL */
    const char *result;      /* a 200 counts only if its body holds this XML element */
    int64_t deadline;        /* or 0 */
    int64_t grace;           /* how long an attempt goes on once it is cancelled */

    /* Kept from one attempt to the next. */
    unsigned attempts;
    uint64_t downloaded;
    char range[48], if_match[MAX_TAG];
    unsigned remedies; /* that have been tried, as bits */

    /* Set for each attempt. */
    const struct route *route;
    struct credential *credential;
    time_t clock_offset;
    char upload_checksum[CHECKSUM_TEXT_SIZE];
};

struct reply {
    long status;                             /* 0 if none came */
    int64_t length;                          /* -1 if not stated */
    int64_t first, last, total;              /* of Content-Range; -1 if not stated */
    char tag[MAX_TAG], code[64], region[64]; /* "" if not stated */
    time_t date;                             /* 0 if not stated */
    enum checksum_kind checksum_kind;
    char checksum[CHECKSUM_TEXT_SIZE];
    char draft_id[HEX_SIZE(DRAFT_ID_BYTES)];
    size_t text_length;
    char text[8 * KIB]; /* the start of a body that is not an object's */
};

/* A worker's state. */
struct worker {
    struct store *store;
    bool is_starved; /* from finding no descriptor until a request has gone out */
    struct reply reply;
    char failure[2 * CURL_ERROR_SIZE];
};

enum outcome {
    ANSWERED,    /* with any status */
    BROKEN,      /* worth a retry; `failure` says what happened */
    SILENT,      /* timed out, and worth a retry */
    UNTRUSTED,   /* the server's certificate */
    WRONG_RANGE, /* a success that is not the bytes asked for; none of them was stored */
    CORRUPT,     /* a download does not match its checksum; worth a retry */
    CANCELLED,
    STARVED, /* of descriptors, so nothing was sent */
    NO_MEMORY
};

/* Attempts the request until it has a final answer. After any result, the worker's reply is that
 * of the last attempt. */
tl_status request_run(struct worker *worker, tl_job *job, struct request *request);

/* remedy.c: whether the refusal in the worker's reply had a cause that is now put right, such as a
 * skewed clock or an expired credential. Each remedy is tried once for a request. */
tl_status request_remedy(struct worker *worker, tl_job *job, struct request *request,
                         bool *is_remedied);
/* Lets the store learn from a request that has succeeded after a remedy. */
void request_confirm_remedies(struct store *store, const struct request *request);
/* Whether the reply says that the credential has expired or is unknown. */
bool reply_rejects_credential(const struct reply *reply);

/* FAIL, with the object's name in front. */
#define FAIL_OBJECT(status, store, key, ...) \
    (error_set(__VA_ARGS__), error_name_object(store, key), (status))

void error_name_object(const struct store *store, const char *key);

/* One attempt. The job may be NULL if the request has no extent. */
enum outcome http_exchange(struct worker *worker, tl_job *job, struct request *request,
                           int64_t silence_timeout);

/* Waits for the answers to the draft's unacknowledged requests, until the deadline or a cancel, and
 * then closes the connections of those that have none. */
void http_settle(struct store *store, tl_job *job, struct draft *draft, int64_t deadline);

uint64_t request_body_size(const struct request *request);

static inline bool reply_has_code(const struct reply *reply, const char *code)
{
    return !strcmp(reply->code, code);
}

static inline bool reply_is_success(const struct reply *reply)
{
    return reply->status >= 200 && reply->status < 300;
}
