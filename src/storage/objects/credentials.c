#include "credentials.h"

#include "platform/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Renewal begins this long before expiry, as in botocore, or at half of a shorter life. */
#define RENEWAL_LEAD (900 * SECOND)
/* A credential is not sent in the last tenth of its life, or the last minute. */
#define EXPIRY_MARGIN (60 * SECOND)
#define RETRY_INTERVAL (10 * SECOND)
#define ANONYMOUS_INTERVAL (60 * SECOND)
#define MAX_LIFE_SECONDS ((time_t)365 * 86400)
#define CLOSE_WAIT (200 * MILLISECOND)

/* Differs whenever a file has been rewritten or replaced. Zeroes if there is no file. */
struct file_version {
    int64_t inode, size, seconds, nanoseconds;
};

struct credentials {
    struct credential_source *source; /* or NULL, and then nothing below the lock changes */
    struct network network;
    _Atomic time_t clock_offset;
    atomic_bool is_closed;

    pthread_mutex_t lock;
    pthread_cond_t has_fetched;
    struct credential *current;
    int64_t renew_at, expires_at, refused_at;
    struct file_version version; /* that the last fetch read */
    bool is_fetching;
    bool is_orphaned; /* the store has gone, so the fetch's thread frees this struct */
    uint64_t fetches; /* that have ended */
    tl_status status; /* of the last fetch */
    char failure[TL_MAX_MESSAGE + 1];
};

tl_status credential_new(const char *identity, const char *secret, const char *token,
                         const char *origin, struct credential **credential)
{
    struct credential *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_NO_MEMORY("a credential");
    made->references = 1;
    tl_status status = text_default(&made->identity, identity, origin)
                           ?: text_default(&made->secret, secret, origin)
                           ?: text_default(&made->token, token, origin);
    if (status)
        credential_release(made);
    else
        *credential = made;
    return status;
}

struct credential *credential_retain(struct credential *credential)
{
    credential->references++;
    return credential;
}

void credential_release(struct credential *credential)
{
    if (!credential || --credential->references)
        return;
    free(credential->identity);
    text_wipe(credential->secret);
    text_wipe(credential->token);
    free(credential);
}

static bool credential_equals(const struct credential *one, const struct credential *other)
{
    return !strcmp(one->identity ?: "", other->identity ?: "") &&
           !strcmp(one->secret ?: "", other->secret ?: "") &&
           !strcmp(one->token ?: "", other->token ?: "");
}

void job_sleep(tl_job *job, int64_t duration)
{
    int64_t end = clock_now() + duration;
    for (int64_t left; (left = end - clock_now()) > 0 && !(job && job->is_cancelled(job));) {
        struct timespec pause = clock_timespec(MIN(left, CANCEL_CHECK_INTERVAL));
        nanosleep(&pause, NULL);
    }
}

static void destroy(struct credentials *credentials)
{
    if (credentials->source)
        credentials->source->free(credentials->source);
    credential_release(credentials->current);
    network_free(&credentials->network);
    pthread_cond_destroy(&credentials->has_fetched);
    pthread_mutex_destroy(&credentials->lock);
    free(credentials);
}

tl_status credentials_open(struct credential_source *source, struct credential *first,
                           const struct network *network, struct credentials **credentials)
{
    struct credentials *made = malloc(sizeof *made);
    if (!made) {
        if (source)
            source->free(source);
        credential_release(first);
        return FAIL_NO_MEMORY("a credential");
    }
    *made = (struct credentials){
        .source = source, .current = first, .renew_at = NEVER, .expires_at = first ? NEVER : 0};
    pthread_mutex_init(&made->lock, NULL);
    condition_init(&made->has_fetched);
    if (!network_copy(&made->network, network)) {
        destroy(made);
        return FAIL_NO_MEMORY("a credential");
    }
    *credentials = made;
    return TL_OK;
}

void credentials_close(struct credentials *credentials)
{
    if (!credentials)
        return;
    credentials->is_closed = true;
    /* A thread that is still in OpenSSL when the program exits would crash it. */
    int64_t until = clock_now() + CLOSE_WAIT;
    pthread_mutex_lock(&credentials->lock);
    while (credentials->is_fetching && clock_now() < until)
        condition_wait(&credentials->has_fetched, &credentials->lock, until);
    bool is_orphaned = credentials->is_orphaned = credentials->is_fetching;
    pthread_mutex_unlock(&credentials->lock);
    if (!is_orphaned)
        destroy(credentials);
}

static struct file_version file_version_of(const struct credential_source *source)
{
    struct stat file;
    if (!source->file || stat(source->file, &file))
        return (struct file_version){0};
    return (struct file_version){(int64_t)file.st_ino, file.st_size, file.st_ctim.tv_sec,
                                 file.st_ctim.tv_nsec};
}

static void adopt(struct credentials *credentials, struct credential *fresh, time_t clock_offset)
{
    int64_t now = clock_now();
    credential_release(credentials->current);
    credentials->current = fresh;
    if (!fresh->expiry) {
        credentials->expires_at = NEVER;
        credentials->renew_at = credential_is_anonymous(fresh) ? now + ANONYMOUS_INTERVAL : NEVER;
        return;
    }
    /* One that seems to have expired already is left for the server to judge, since the clock here
     * may be wrong, and AWS extends an instance's credentials while it cannot renew them. */
    time_t seconds = MIN(fresh->expiry - time(NULL) - clock_offset, MAX_LIFE_SECONDS);
    int64_t life = seconds > 0 ? seconds * SECOND : RETRY_INTERVAL;
    credentials->renew_at = now + life - MIN(life / 2, RENEWAL_LEAD);
    credentials->expires_at = now + life - MIN(life / 10, EXPIRY_MARGIN);
}

static bool is_fetch_cancelled(tl_job *job)
{
    return CONTAINER_OF(job, struct fetch, job)->credentials->is_closed;
}

static void *run_fetch(void *argument)
{
    struct credentials *credentials = argument;
    struct credential_source *source = credentials->source;
    struct fetch fetch = {{.is_cancelled = is_fetch_cancelled},
                          credentials,
                          &credentials->network,
                          credentials->clock_offset};
    struct file_version version = file_version_of(source);
    struct credential *fresh = NULL;
    tl_status status = source->fetch(source, &fetch, &fresh);

    pthread_mutex_lock(&credentials->lock);
    if (!status) {
        adopt(credentials, fresh, fetch.clock_offset);
    } else {
        snprintf(credentials->failure, sizeof credentials->failure, "%s", tl_last_error());
        credentials->renew_at = clock_now() + RETRY_INTERVAL;
    }
    credentials->status = status;
    credentials->version = version;
    credentials->is_fetching = false;
    credentials->fetches++;
    bool is_orphaned = credentials->is_orphaned;
    pthread_cond_broadcast(&credentials->has_fetched);
    pthread_mutex_unlock(&credentials->lock);
    if (is_orphaned)
        destroy(credentials);
    return NULL;
}

/* With the lock. Does nothing if a fetch is running. */
static tl_status start_fetch(struct credentials *credentials)
{
    if (credentials->is_fetching)
        return TL_OK;
    cpu_set_t cores;
    pthread_t thread;
    system_cores(&cores);
    tl_status status = system_start_thread(&thread, &cores, run_fetch, credentials);
    if (status)
        return status;
    pthread_detach(thread);
    credentials->is_fetching = true;
    return TL_OK;
}

/* With the lock. Gives the result of the running fetch, or of a new one. */
static tl_status await_fetch(struct credentials *credentials, tl_job *job, int64_t deadline)
{
    /* Ending before the store's stall timeout lets the error name the source. */
    int64_t patience = 2 * credentials->network.silence_timeout;
    int64_t until = MIN(clock_now() + patience, deadline ?: NEVER);
    uint64_t fetches = credentials->fetches;
    tl_status status = start_fetch(credentials);
    while (!status && fetches == credentials->fetches) {
        condition_wait(&credentials->has_fetched, &credentials->lock,
                       clock_now() + CANCEL_CHECK_INTERVAL);
        pthread_mutex_unlock(&credentials->lock);
        if (job && job->is_cancelled(job))
            status = FAIL(TL_ERR_CANCELLED, "the request was cancelled");
        pthread_mutex_lock(&credentials->lock);
        if (!status && fetches == credentials->fetches && clock_now() >= until)
            status = FAIL(TL_ERR_UNREACHABLE, "no credentials have come from %s in %.3g s",
                          credentials->source->name, clock_seconds(patience));
    }
    if (!status && credentials->status)
        return FAIL(credentials->status, "%s", credentials->failure);
    return status;
}

tl_status credentials_get(struct credentials *credentials, tl_job *job, int64_t deadline,
                          struct credential **credential)
{
    if (!credentials->source) {
        *credential = credential_retain(credentials->current);
        return TL_OK;
    }
    struct file_version version = file_version_of(credentials->source);
    tl_status status = TL_OK;
    pthread_mutex_lock(&credentials->lock);
    int64_t now = clock_now();
    if (now >= credentials->expires_at)
        status = await_fetch(credentials, job, deadline);
    else if (memcmp(&version, &credentials->version, sizeof version) != 0)
        await_fetch(credentials, job, deadline); /* a half-written file leaves the old keys */
    else if (now >= credentials->renew_at)
        start_fetch(credentials);
    if (!status)
        *credential = credential_retain(credentials->current);
    pthread_mutex_unlock(&credentials->lock);
    return status;
}

tl_status credentials_replace(struct credentials *credentials, tl_job *job, int64_t deadline,
                              const struct credential *refused, int64_t interval, bool *is_replaced)
{
    tl_status status = TL_OK;
    pthread_mutex_lock(&credentials->lock);
    bool is_due = credentials->is_fetching || !credentials->refused_at ||
                  clock_now() >= credentials->refused_at + interval;
    if (credentials->source && credentials->current == refused && is_due) {
        credentials->refused_at = clock_now();
        status = await_fetch(credentials, job, deadline);
    }
    *is_replaced = !credential_equals(credentials->current, refused);
    pthread_mutex_unlock(&credentials->lock);
    return status;
}

time_t credentials_clock_offset(const struct credentials *credentials)
{
    return credentials->clock_offset;
}

void credentials_set_clock_offset(struct credentials *credentials, time_t offset)
{
    credentials->clock_offset = offset;
}
