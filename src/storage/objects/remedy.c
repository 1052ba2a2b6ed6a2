/* Refusals that the client can put right by itself. */
#include "http.h"

#include <stdlib.h>

/* A refusal for another cause, such as a missing permission, rarely says that a credential is old,
 * and must not make every request fetch one. */
#define DOUBTFUL_RENEWAL_INTERVAL (60 * SECOND)
/* After an unsigned request was refused: the metadata service may have been away for a moment. */
#define UNSIGNED_RENEWAL_INTERVAL (3 * SECOND)

enum { NEW_CLOCK = 1, NEW_ROUTE = 2, NO_CHECKSUMS = 4, NEW_CREDENTIAL = 8 };

static bool has_any_code(const struct reply *reply, const char *const *codes)
{
    while (*codes && !reply_has_code(reply, *codes))
        codes++;
    return *codes;
}

bool reply_rejects_credential(const struct reply *reply)
{
    static const char *const codes[] = {"ExpiredToken",
                                        "InvalidToken",
                                        "InvalidTokenId",
                                        "TokenRefreshRequired",
                                        "InvalidAccessKeyId",
                                        "InvalidAuthenticationInfo",
                                        NULL};
    return has_any_code(reply, codes);
}

/* The answer to a HEAD has no code, and S3 gives 400 for an expired token. */
static bool may_concern_signature(const struct reply *reply)
{
    return reply->status == 401 || reply->status == 403 ||
           (reply->status == 400 && !*reply->code) || reply_has_code(reply, "RequestExpired");
}

static bool correct_clock(struct store *store, const struct reply *reply,
                          const struct request *request)
{
    time_t offset = reply->date - time(NULL);
    if (!reply->date || !may_concern_signature(reply) ||
        !clock_is_skewed(request->clock_offset, offset))
        return false;
    credentials_set_clock_offset(store->credentials, offset);
    return true;
}

static bool follow_region(struct store *store, const struct reply *reply,
                          const struct request *request)
{
    if (!store->may_move || request->route != &store->first_route || !*reply->region ||
        !strcmp(reply->region, request->route->region))
        return false;
    struct route *route = calloc(1, sizeof *route), *none = NULL;
    if (route && (store->service->reroute(store, reply->region, route) ||
                  !atomic_compare_exchange_strong(&store->moved_route, &none, route))) {
        route_free(route);
        free(route);
    }
    return store->moved_route;
}

/* Servers that predate these headers mostly ignore them, but some refuse. */
static bool drop_checksum(const struct store *store, const struct reply *reply,
                          struct request *request)
{
    static const char *const codes[] = {"InvalidArgument", "InvalidRequest", "NotImplemented",
                                        "UnsupportedHeader", NULL};
    enum auto_switch mode = request->download ? store->read_checksums : store->write_checksums;
    if (!request->checksum.name || mode == SWITCH_ON ||
        !(reply->status == 501 || has_any_code(reply, codes)))
        return false;
    request->checksum = (struct field){0};
    return true;
}

static bool try_once(struct request *request, unsigned remedy, bool has_worked)
{
    if (has_worked)
        request->remedies |= remedy;
    return has_worked;
}

tl_status request_remedy(struct worker *worker, tl_job *job, struct request *request,
                         bool *is_remedied)
{
    struct store *store = worker->store;
    const struct reply *reply = &worker->reply;
    unsigned tried = request->remedies;
    *is_remedied = try_once(request, NEW_CLOCK,
                            !(tried & NEW_CLOCK) && correct_clock(store, reply, request)) ||
                   try_once(request, NEW_ROUTE, follow_region(store, reply, request)) ||
                   try_once(request, NO_CHECKSUMS, drop_checksum(store, reply, request));
    bool is_rejected = reply_rejects_credential(reply);
    if (*is_remedied || tried & NEW_CREDENTIAL || !(is_rejected || may_concern_signature(reply)))
        return TL_OK;
    request->remedies |= NEW_CREDENTIAL;
    int64_t interval = credential_is_anonymous(request->credential) ? UNSIGNED_RENEWAL_INTERVAL
                                                                    : DOUBTFUL_RENEWAL_INTERVAL;
    tl_status status =
        credentials_replace(store->credentials, job, request->deadline, request->credential,
                            is_rejected ? 0 : interval, is_remedied);
    /* Why no new credential could be had matters only if the old one is what the server refused. */
    return is_rejected || status == TL_ERR_CANCELLED ? status : TL_OK;
}

void request_confirm_remedies(struct store *store, const struct request *request)
{
    if (request->remedies & NO_CHECKSUMS)
        *(request->download ? &store->read_checksums : &store->write_checksums) = SWITCH_OFF;
}
