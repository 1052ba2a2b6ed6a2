/* AWS's shared credentials and config files, as aws-c-sdkutils parses them. No line of either is
 * ever quoted in an error. */
#pragma once

#include "credentials.h"

enum aws_file { AWS_CREDENTIALS_FILE, AWS_CONFIG_FILE, AWS_FILES };

/* Begins as zeroes. */
struct aws_profiles {
    struct string paths[AWS_FILES];
    struct aws_profile_collection *files[AWS_FILES]; /* NULL where there is no file */
    char *name;                                      /* of the chosen profile */
    bool is_named;                                   /* by the user, so it has to exist */
};

/* `name` is the store's option, or NULL. A missing file is no error, and one that cannot be read is
 * TL_ERR_DENIED. Whatever the result, the profiles can be used, and have to be freed. */
tl_status aws_profiles_load(struct aws_profiles *profiles, const char *name);
void aws_profiles_free(struct aws_profiles *profiles);
/* Reads the file whose path is in `paths` into `files`. */
tl_status aws_profiles_read(struct aws_profiles *profiles, enum aws_file file);

bool aws_profile_exists(const struct aws_profiles *profiles, const char *name);
/* The first file in which the profile has the key, or AWS_FILES. */
enum aws_file aws_profile_find(const struct aws_profiles *profiles, const char *name,
                               const char *key);
/* As text_default(), from a key of the profile. "s3.addressing_style" stands for a nested key. */
tl_status aws_profile_get(const struct aws_profiles *profiles, const char *name, const char *key,
                          char **value);
/* The access key, secret key and session token that the profile has in one file. */
tl_status aws_profile_keys(const struct aws_profiles *profiles, const char *name,
                           enum aws_file file, struct credential **credential);
/* As text_default(), from the profile's sso-session section or else from the profile. */
tl_status aws_profile_sso_region(const struct aws_profiles *profiles, const char *name,
                                 char **region);

/* As text_default(), from the variable and then from the chosen profile. Either may be NULL. */
tl_status aws_setting(const struct aws_profiles *profiles, const char *variable, const char *key,
                      char **value);
/* Leaves `is_on` alone if neither is set. */
tl_status aws_switch(const struct aws_profiles *profiles, const char *variable, const char *key,
                     bool *is_on);
/* As text_default(), from whichever setting names the URL of a service, such as "s3" or "sts". */
tl_status aws_configured_endpoint(const struct aws_profiles *profiles, const char *service,
                                  char **url);
