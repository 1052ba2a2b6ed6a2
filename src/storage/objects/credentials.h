/* A store's current credential, and its renewal.
 *
 * Only a request starts a fetch, so an idle store does nothing. The fetch runs on a thread of its
 * own, which ends with the fetch. Requests go on with the old credential while that is valid, and
 * otherwise wait in a way that a cancel ends. A fetch that hangs may outlive its store.
 */
#pragma once

#include "address.h"
#include "platform/util.h"

#include <stdatomic.h>
#include <towline/store.h>

#define CANCEL_CHECK_INTERVAL (25 * MILLISECOND)

/* Counted, and constant once it is shared. With neither secret nor token, it is anonymous. */
struct credential {
    atomic_uint references;
    char *identity;  /* the access key or the account */
    char *secret;    /* the secret key or the account key */
    char *token;     /* a session token, a shared access signature or a bearer token */
    bool is_bearer;  /* the token is from Microsoft Entra ID */
    bool is_session; /* the token is from S3 Express's CreateSession */
    time_t expiry;   /* on the issuer's clock, or 0 */
};

/* Copies the texts, any of which may be NULL. Errors name `origin`, and never quote a text. */
tl_status credential_new(const char *identity, const char *secret, const char *token,
                         const char *origin, struct credential **credential);
struct credential *credential_retain(struct credential *credential);
/* Accepts NULL. */
void credential_release(struct credential *credential);

static inline bool credential_is_anonymous(const struct credential *credential)
{
    return !credential->secret && !credential->token;
}

/* Sleeps until the time has passed or the job, which may be NULL, is cancelled. */
void job_sleep(tl_job *job, int64_t duration);

/* One run of a source. */
struct fetch {
    tl_job job; /* only `is_cancelled` is set; it is true once the store has closed */
    struct credentials *credentials;
    const struct network *network;
    time_t clock_offset; /* the seconds by which the last server to answer was ahead of us */
};

/* The first member of each source's own struct. */
struct credential_source {
    /* May block. Never runs twice at once, and never fails with TL_ERR_NOT_FOUND, which would stand
     * for a missing object. */
    tl_status (*fetch)(struct credential_source *source, struct fetch *fetch,
                       struct credential **credential);
    void (*free)(struct credential_source *source);
    const char *name; /* for messages, such as "the container's credential service" */
    const char *file; /* optional: the credential is fetched again whenever this file changes */
};

struct credentials;

/* Takes over `source` and `first`, even if it fails. Without a source, `first` serves for good. */
tl_status credentials_open(struct credential_source *source, struct credential *first,
                           const struct network *network, struct credentials **credentials);
/* Cancels any fetch, and waits for that only briefly. Accepts NULL. */
void credentials_close(struct credentials *credentials);

/* Gives a credential to release. The job may be NULL, and the deadline 0. */
tl_status credentials_get(struct credentials *credentials, tl_job *job, int64_t deadline,
                          struct credential **credential);

/* Follows a server's refusal of `refused`: fetches another, unless a refusal did so within the last
 * `interval`. Sets `is_replaced` if the current credential now differs from the refused one. */
tl_status credentials_replace(struct credentials *credentials, tl_job *job, int64_t deadline,
                              const struct credential *refused, int64_t interval,
                              bool *is_replaced);

/* The seconds by which the store's server is ahead of this machine. Signatures add them. */
time_t credentials_clock_offset(const struct credentials *credentials);
void credentials_set_clock_offset(struct credentials *credentials, time_t offset);

/* Whether a server whose clock is `actual` seconds ahead may refuse what was signed for `assumed`.
 * The services allow 5 to 15 minutes. */
static inline bool clock_is_skewed(time_t assumed, time_t actual)
{
    return actual > assumed + 60 || actual < assumed - 60;
}
