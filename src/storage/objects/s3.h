/* What the files of the S3 service share. */
#pragma once

#include "service.h"

enum addressing { ADDRESSING_PATH, ADDRESSING_VIRTUAL, ADDRESSING_AUTO };

/* What AWS's endpoint rules need to find a bucket in any region. */
struct s3_bucket {
    char *name;     /* or the ARN of an access point */
    char *prefix;   /* of every key, without its last slash; or NULL */
    char *endpoint; /* or NULL for AWS's */
    enum addressing addressing;
    bool uses_fips, uses_dual_stack, uses_acceleration, uses_arn_region, skips_sessions;
};

/* s3_settings.c */
tl_status s3_configure(struct store *store, const tl_option *options, size_t count);

/* s3_route.c */
tl_status s3_find_route(const struct s3_bucket *bucket, const char *region, struct route *route);
/* Adds what follows a service's label in AWS's host names, such as "us-east-1.amazonaws.com". */
tl_status s3_add_regional_domain(const char *region, struct string *host);

/* s3_express.c: makes the store sign with the keys of sessions, which its own credentials open. */
tl_status s3_use_sessions(struct store *store);
/* The Expiration in an XML reply of S3 or STS, or 0. */
time_t s3_read_expiration(char *xml);
