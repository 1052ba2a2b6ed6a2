/* AWS's credential chain.
 *
 * aws_chain.c chooses one origin when the store opens, in botocore's order, and aws_providers.c
 * runs aws-c-auth's provider for that origin. aws-c-auth's own default chain is not used: it lacks
 * SSO, and moves on to another identity whenever the configured one fails.
 */
#pragma once

#include "aws_profiles.h"
#include "issuer.h"
#include "service.h"

#define MAX_ROLES 8

#define NO_AWS_CREDENTIALS                                                                      \
    "no credentials: give access_key and secret_key, set AWS_PROFILE or AWS_ACCESS_KEY_ID and " \
    "AWS_SECRET_ACCESS_KEY, or for a public bucket set the option anonymous"

enum aws_origin {
    AWS_NO_ORIGIN,
    AWS_FROM_KEYS, /* in the environment, for a role */
    AWS_FROM_FILE,
    AWS_FROM_PROCESS,
    AWS_FROM_WEB_IDENTITY,
    AWS_FROM_SSO,
    AWS_FROM_CONTAINER,
    AWS_FROM_INSTANCE,
};

struct aws_role {
    char *arn, *session_name, *external_id;
    uint64_t seconds;
};

struct aws_chain {
    struct credential_source source;
    enum aws_origin origin;
    struct credential *keys;                 /* as they were when the store opened */
    char *profile;                           /* that has the keys, the process or the SSO role */
    enum aws_file file;                      /* that has the keys */
    struct aws_profile_collection *profiles; /* for SSO */
    struct string sso_profile;               /* as `profiles` spells it */
    struct string command;                   /* of the process, for the shell */
    char *path;                              /* of the keys, or of a token */
    char *container_url, *container_token;
    struct aws_role web_role;
    struct issuer issuer; /* of SSO, the container or the instance */
    bool needs_imds_v2;
    bool may_go_unsigned; /* until the instance has given a credential */

    struct aws_role roles[MAX_ROLES]; /* assumed from the last to the first */
    size_t role_count;
    struct issuer sts;
    char *region; /* of STS */
};

/* Sets the credentials of a store that was given no keys. `has_own_profile` says that an option
 * names the profile, which then beats the environment's web identity. */
tl_status aws_chain_open(const struct aws_profiles *profiles, bool has_own_profile,
                         const char *region, struct store *store);

/* The keys in AWS_ACCESS_KEY_ID and its companions; leaves `keys` alone without them. */
tl_status aws_environment_keys(struct credential **keys);

/* aws_process.c */
/* Sets the command from the chain's profile. */
tl_status aws_process_prepare(struct aws_chain *chain, const struct aws_profiles *profiles);
tl_status aws_process_fetch(const struct aws_chain *chain, struct fetch *fetch,
                            struct credential **credential);

/* aws_providers.c */
tl_status aws_chain_fetch(struct credential_source *source, struct fetch *fetch,
                          struct credential **credential);
