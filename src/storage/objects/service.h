/* What S3 and Azure share, and the table of what each service does in its own way. */
#pragma once

#include "encoding.h"

#include <pthread.h>
#include <stdatomic.h>
#include <towline/store.h>

#define MAX_KEY 1024
#define DRAFT_ID_BYTES 16

struct connection;
struct worker;
struct curl_slist;
struct request;

struct field {
    const char *name, *value;
};

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t has_idle;
    struct connection *idle; /* the latest first, as that is the likeliest to be alive */
    unsigned idle_count, waiters;
};

/* Constant once the store is open, but for the last two fields. */
struct store {
    const struct service *service;
    char name[TL_MAX_NAME + 1];
    bool is_secure;
    struct string host;    /* with the port, unless that is the scheme's own */
    struct string path;    /* of the bucket or container, escaped, without a last slash */
    size_t bucket_in_host; /* the length of the label that virtual addressing puts first */
    char *ca_bundle;       /* or NULL */
    unsigned connections;
    uint64_t part_size;
    int64_t silence_timeout; /* at the first attempt */

    char *identity; /* the access key or the account */
    char *secret;
    char *token; /* a session token or a shared access signature */
    char *region;

    _Atomic int64_t container_trusted_until;
    struct pool pool;
};

struct object {
    struct store *store;
    const char *key; /* the end of `target` */
    char target[];
};

struct draft {
    const struct object *object;
    uint64_t part_size, part_count;
    char id[HEX_SIZE(DRAFT_ID_BYTES)]; /* random */
    bool is_committed, is_aborted;
    struct connection *unacknowledged; /* each has sent a request that would publish the draft */
    atomic_bool has_stray_part;        /* a part's request failed, and may yet land */
    char upload_id[1024];
    char *part_tags[]; /* each written by one worker, and read after all have finished */
};

struct service {
    const char *kind;
    const char *missing_object_code;
    struct field put_header; /* optional: for the upload of a whole object */
    bool commits_once; /* a commit that is repeated changes nothing, even after a later write */
    uint64_t min_part_size, max_part_size, most_parts;

    tl_status (*configure)(struct store *store, const tl_option *options, size_t count);
    /* Optional. Refuses a key that the service would take for another. */
    tl_status (*check_key)(const struct store *store, const char *key);
    /* Adds the request's own header and those that authorise it. It may extend the query. */
    bool (*sign)(const struct store *store, const struct request *request, const char *path,
                 struct string *query, struct curl_slist **headers);

    /* For drafts of several parts. `begin` and `abort` are optional. */
    tl_status (*begin)(struct worker *worker, tl_job *job, struct draft *draft);
    tl_status (*put_part)(struct worker *worker, tl_job *job, struct draft *draft, uint64_t index,
                          const tl_extent *extent);
    tl_status (*commit)(struct worker *worker, tl_job *job, struct draft *draft);
    /* True if the server has dropped the parts, so that no commit can succeed any more. */
    bool (*abort)(struct worker *worker, struct draft *draft);
};

extern const struct service s3_service, azure_service;

tl_status s3_configure(struct store *store, const tl_option *options, size_t count);

#define MAX_AZURE_KEY_TEXT 256
tl_status azure_configure(struct store *store, const tl_option *options, size_t count);
/* Gives the size of the decoded key, or 0 if the text is not base64. */
size_t azure_decode_key(const char *text, uint8_t key[MAX_AZURE_KEY_TEXT]);
