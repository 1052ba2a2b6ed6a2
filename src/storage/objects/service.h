/* What S3 and Azure share, and the table of what each service does in its own way. */
#pragma once

#include "checksum.h"
#include "credentials.h"

#include <pthread.h>
#include <stdatomic.h>
#include <towline/store.h>

#define MAX_KEY 1024
#define DRAFT_ID_BYTES 16

struct connection;
struct worker;
struct curl_slist;
struct request;

enum auto_switch { SWITCH_OFF, SWITCH_ON, SWITCH_AUTO };

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t has_idle;
    struct connection *idle; /* the latest first, as that is the likeliest to be alive */
    unsigned idle_count, waiters;
};

/* Where a store's requests go, and the scope that S3's are signed for. */
struct route {
    struct address address;    /* its path is what comes before a key's slash */
    size_t bucket_in_host;     /* the length of the label that virtual addressing puts first */
    size_t bucket_path_length; /* of the path without the prefix of the keys */
    char *region, *signing_name;
    bool is_multi_region, has_sessions;
};

/* Constant once the store is open, but for the last group of fields. */
struct store {
    const struct service *service;
    char name[TL_MAX_NAME + 1];
    struct route first_route;
    struct s3_bucket *bucket;
    bool may_move; /* no region was set, so the one that the server names is taken */
    struct network network;
    unsigned connections;
    uint64_t part_size;
    enum auto_switch anonymous;
    struct credentials *credentials;

    struct route *_Atomic moved_route; /* set at most once */
    /* SWITCH_AUTO turns into SWITCH_OFF if the server cannot take checksums. */
    _Atomic enum auto_switch write_checksums, read_checksums;
    _Atomic int64_t container_trusted_until;
    struct pool pool;
};

/* What the server has said of one part of a draft. */
struct part {
    char *tag;
    char checksum[CHECKSUM_TEXT_SIZE]; /* or "" */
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
    bool has_checksums;
    char upload_id[1024];
    struct part parts[]; /* each written by one worker, and read after all have finished */
};

struct service {
    const char *kind;
    const char *missing_object_code;
    struct field put_header; /* optional: for the upload of a whole object */
    bool commits_once; /* a commit that is repeated changes nothing, even after a later write */
    uint64_t min_part_size, max_part_size, most_parts;

    tl_status (*configure)(struct store *store, const tl_option *options, size_t count);
    /* Optional. Frees what `configure` has set for this service alone. */
    void (*close)(struct store *store);
    /* Optional. Finds the route to the store in another region. */
    tl_status (*reroute)(const struct store *store, const char *region, struct route *route);
    /* Optional. Refuses a key that the service would take for another. */
    tl_status (*check_key)(const struct store *store, const char *key);
    /* Adds the request's own header and those that authorise it. It may extend the query. */
    bool (*sign)(const struct request *request, const char *path, struct string *query,
                 struct curl_slist **headers);

    /* For drafts of several parts. `begin` and `abort` are optional. */
    tl_status (*begin)(struct worker *worker, tl_job *job, struct draft *draft);
    tl_status (*put_part)(struct worker *worker, tl_job *job, struct draft *draft, uint64_t index,
                          const tl_extent *extent);
    tl_status (*commit)(struct worker *worker, tl_job *job, struct draft *draft);
    /* True if the server has dropped the parts, so that no commit can succeed any more. */
    bool (*abort)(struct worker *worker, struct draft *draft);
};

extern const struct service s3_service, azure_service;

void route_free(struct route *route);
/* Gives the store an anonymous credential, for good. */
tl_status store_go_unsigned(struct store *store);

#define MAX_AZURE_KEY_TEXT 256
#define NO_AZURE_CREDENTIALS                                                                     \
    "no credentials: give account_key, sas_token or connection_string, or set up a workload or " \
    "managed identity"
tl_status azure_configure(struct store *store, const tl_option *options, size_t count);
/* Sets the credentials of a store that has neither a key nor a shared access signature. */
tl_status azure_use_identity(struct store *store);
/* Gives the size of the decoded key, or 0 if the text is not base64. */
size_t azure_decode_key(const char *text, uint8_t key[MAX_AZURE_KEY_TEXT]);
