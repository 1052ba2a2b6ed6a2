#include "aws_profiles.h"

#include "aws_library.h"
#include "aws_syntax.h"
#include "settings.h"

#include <aws/common/string.h>
#include <aws/sdkutils/aws_profile.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UTF8_MARK "\xef\xbb\xbf"
#define MAX_FILE (16 * MIB)

static tl_status parse(char *text, const char *path, enum aws_file file,
                       struct aws_profile_collection **collection)
{
    if (!strncmp(text, "\xff\xfe", 2) || !strncmp(text, "\xfe\xff", 2))
        return FAIL(TL_ERR_INVALID, "'%s' is in UTF-16; save it as UTF-8", path);
    struct string rewritten = {0};
    tl_status status = aws_syntax_rewrite(text + (strncmp(text, UTF8_MARK, 3) ? 0 : 3),
                                          file == AWS_CONFIG_FILE, &rewritten);
    struct aws_byte_buf buffer = aws_byte_buf_from_c_str(string_text(&rewritten));
    if (!status && !(*collection = aws_profile_collection_new_from_buffer(
                         aws_default_allocator(), &buffer,
                         file == AWS_CONFIG_FILE ? AWS_PST_CONFIG : AWS_PST_CREDENTIALS)))
        status = FAIL(TL_ERR_INVALID, "it is not made of [sections] with lines of key = value");
    string_free(&rewritten);
    return status ? FAIL(status, "in '%s', %s", path, tl_last_error()) : TL_OK;
}

tl_status aws_profiles_read(struct aws_profiles *profiles, enum aws_file file)
{
    const char *path = string_text(&profiles->paths[file]);
    struct string text = {0};
    tl_status status = string_add_file(&text, path, MAX_FILE);
    if (!status && text.length)
        status = parse(text.data, path, file, &profiles->files[file]);
    string_free(&text);
    if (status == TL_ERR_NOT_FOUND && strchr(path, '$')) /* Python's SDK would find the file */
        return FAIL(TL_ERR_INVALID, "there is no file '%s'; write out the variable in that path",
                    path);
    return status == TL_ERR_NOT_FOUND ? TL_OK : status;
}

/* aws-c-sdkutils would let the user of a setuid program choose the file, and so a command. */
static tl_status find_path(const char *variable, const char *usual, struct string *path)
{
    char *chosen = NULL;
    tl_status status = setting_from_environment(&chosen, variable);
    const char *given = chosen ?: usual;
    if (!strncmp(given, "~/", 2)) {
        const char *home = secure_getenv("HOME");
        struct passwd entry, *found = NULL;
        char space[4 * KIB];
        if (!home && !getpwuid_r(geteuid(), &entry, space, sizeof space, &found) && found)
            home = found->pw_dir;
        string_add(path, "%s", home ?: "");
        given++;
    }
    string_add(path, "%s", given);
    free(chosen);
    return status ?: path->is_broken ? FAIL_NO_MEMORY("a path") : TL_OK;
}

tl_status aws_profiles_load(struct aws_profiles *profiles, const char *name)
{
    /* botocore and the C++ SDK both put AWS_DEFAULT_PROFILE first. */
    TRY(text_default(&profiles->name, name, "profile"));
    TRY(setting_from_environment(&profiles->name, "AWS_DEFAULT_PROFILE"));
    TRY(setting_from_environment(&profiles->name, "AWS_PROFILE"));
    profiles->is_named = profiles->name && strcmp(profiles->name, "default") != 0;
    TRY(text_default(&profiles->name, "default", "profile"));
    TRY(find_path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials",
                  &profiles->paths[AWS_CREDENTIALS_FILE]));
    TRY(find_path("AWS_CONFIG_FILE", "~/.aws/config", &profiles->paths[AWS_CONFIG_FILE]));
    tl_status status = aws_profiles_read(profiles, AWS_CREDENTIALS_FILE);
    if (status && status != TL_ERR_DENIED)
        return status;
    return aws_profiles_read(profiles, AWS_CONFIG_FILE) ?: status;
}

void aws_profiles_free(struct aws_profiles *profiles)
{
    for (size_t i = 0; i < AWS_FILES; i++) {
        string_free(&profiles->paths[i]);
        aws_profile_collection_release(profiles->files[i]);
    }
    free(profiles->name);
}

static const struct aws_profile *find_section(const struct aws_profile_collection *file,
                                              enum aws_profile_section_type type, const char *name)
{
    if (!file || !name)
        return NULL;
    struct aws_string *wanted = aws_string_new_from_c_str(aws_default_allocator(), name);
    const struct aws_profile *section = aws_profile_collection_get_section(file, type, wanted);
    aws_string_destroy(wanted);
    return section;
}

static const struct aws_profile *find_profile(const struct aws_profiles *profiles,
                                              enum aws_file file, const char *name)
{
    struct string encoded = {0};
    string_add_escaped(&encoded, name, "");
    const struct aws_profile *profile =
        find_section(profiles->files[file], AWS_PROFILE_SECTION_TYPE_PROFILE, encoded.data);
    string_free(&encoded);
    return profile;
}

/* NULL if the section is, or the value is missing or empty. */
static const char *find_value(const struct aws_profile *section, const char *key)
{
    if (!section)
        return NULL;
    size_t length = strcspn(key, ".");
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_string *outer = aws_string_new_from_array(allocator, (const uint8_t *)key, length);
    const struct aws_profile_property *property = aws_profile_get_property(section, outer);
    const struct aws_string *value = property ? aws_profile_property_get_value(property) : NULL;
    if (property && key[length]) {
        struct aws_string *inner = aws_string_new_from_c_str(allocator, key + length + 1);
        value = aws_profile_property_get_sub_property(property, inner);
        aws_string_destroy(inner);
    }
    aws_string_destroy(outer);
    return value && value->len ? aws_string_c_str(value) : NULL;
}

/* No setting begins and ends in a quote, so those cannot be meant. */
static tl_status get_value(const struct aws_profile *section, const char *key, char **value)
{
    if (*value)
        return TL_OK;
    TRY(text_default(value, find_value(section, key), key));
    char *text = *value;
    size_t length = text ? strlen(text) : 0;
    if (length >= 2 && strchr("\"'", *text) && text[length - 1] == *text) {
        text[length - 1] = '\0';
        *value = NULL;
        tl_status status = text_default(value, text + 1, key);
        text_wipe(text);
        return status;
    }
    return TL_OK;
}

bool aws_profile_exists(const struct aws_profiles *profiles, const char *name)
{
    return find_profile(profiles, AWS_CREDENTIALS_FILE, name) ||
           find_profile(profiles, AWS_CONFIG_FILE, name);
}

enum aws_file aws_profile_find(const struct aws_profiles *profiles, const char *name,
                               const char *key)
{
    enum aws_file file = AWS_CREDENTIALS_FILE;
    while (file < AWS_FILES && !find_value(find_profile(profiles, file, name), key))
        file++;
    return file;
}

tl_status aws_profile_get(const struct aws_profiles *profiles, const char *name, const char *key,
                          char **value)
{
    enum aws_file file = aws_profile_find(profiles, name, key);
    return file < AWS_FILES ? get_value(find_profile(profiles, file, name), key, value) : TL_OK;
}

tl_status aws_profile_keys(const struct aws_profiles *profiles, const char *name,
                           enum aws_file file, struct credential **credential)
{
    static const char *const keys[] = {"aws_access_key_id", "aws_secret_access_key",
                                       "aws_session_token", "aws_security_token"};
    const char *path = string_text(&profiles->paths[file]);
    char *values[COUNT_OF(keys)] = {0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < COUNT_OF(keys) && !status; i++) {
        status = get_value(find_profile(profiles, file, name), keys[i], &values[i]);
        if (values[i] && !is_ascii(values[i], strlen(values[i])))
            status = FAIL(TL_ERR_INVALID,
                          "%s in '%s' holds a character outside ASCII, such as a no-break space; "
                          "type it again",
                          keys[i], path);
    }
    if (!status && !(values[0] && values[1]))
        status = FAIL(TL_ERR_INVALID, "no credentials: the profile '%s' in '%s' lacks %s", name,
                      path, keys[values[0] ? 1 : 0]);
    if (!status)
        status = credential_new(values[0], values[1], values[2] ?: values[3], path, credential);
    settings_free(values, COUNT_OF(values));
    return status;
}

/* The section of the config file that a key of the profile names. NULL if there is no such key. */
static tl_status find_named_section(const struct aws_profiles *profiles, const char *name,
                                    enum aws_profile_section_type type,
                                    const struct aws_profile **section)
{
    bool is_sso = type == AWS_PROFILE_SECTION_TYPE_SSO_SESSION;
    char *wanted = NULL;
    tl_status status =
        aws_profile_get(profiles, name, is_sso ? "sso_session" : "services", &wanted);
    *section = find_section(profiles->files[AWS_CONFIG_FILE], type, wanted);
    if (wanted && !*section)
        status = FAIL(TL_ERR_INVALID, "AWS's config file has no [%s %s]%s",
                      is_sso ? "sso-session" : "services", wanted,
                      is_made_of(wanted, "-_.@:+/")
                          ? ""
                          : ", or cannot; use letters, digits and - in that name");
    free(wanted);
    return status;
}

tl_status aws_profile_sso_region(const struct aws_profiles *profiles, const char *name,
                                 char **region)
{
    const struct aws_profile *session;
    TRY(find_named_section(profiles, name, AWS_PROFILE_SECTION_TYPE_SSO_SESSION, &session));
    TRY(get_value(session, "sso_region", region));
    return aws_profile_get(profiles, name, "sso_region", region);
}

tl_status aws_setting(const struct aws_profiles *profiles, const char *variable, const char *key,
                      char **value)
{
    if (variable)
        TRY(setting_from_environment(value, variable));
    return key ? aws_profile_get(profiles, profiles->name, key, value) : TL_OK;
}

tl_status aws_switch(const struct aws_profiles *profiles, const char *variable, const char *key,
                     bool *is_on)
{
    char *text = NULL;
    tl_status status = aws_setting(profiles, variable, key, &text);
    if (text && text_to_switch(text, is_on))
        status = FAIL(TL_ERR_INVALID, "%s: %s",
                      variable && secure_getenv(variable) ? variable : key, tl_last_error());
    free(text);
    return status;
}

tl_status aws_configured_endpoint(const struct aws_profiles *profiles, const char *service,
                                  char **url)
{
    bool is_ignored = false;
    TRY(aws_switch(profiles, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
                   "ignore_configured_endpoint_urls", &is_ignored));
    if (is_ignored)
        return TL_OK;
    char variable[64] = "AWS_ENDPOINT_URL_", nested[64];
    for (const char *next = service; *next; next++)
        text_append(variable, sizeof variable, "%c", *next >= 'a' ? *next - 'a' + 'A' : *next);
    snprintf(nested, sizeof nested, "%s.endpoint_url", service);
    TRY(setting_from_environment(url, variable));
    TRY(setting_from_environment(url, "AWS_ENDPOINT_URL"));
    TRY(aws_setting(profiles, NULL, nested, url));
    const struct aws_profile *services;
    TRY(find_named_section(profiles, profiles->name, AWS_PROFILE_SECTION_TYPE_SERVICES, &services));
    TRY(get_value(services, nested, url));
    return aws_setting(profiles, NULL, "endpoint_url", url);
}
