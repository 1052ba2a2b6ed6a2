/* The files are read as people save them: with CRLF, a byte order mark, comments and stray space.
 * The three parts of a credential always come from one file. No line is ever quoted in an error.
 */
#include "s3_profile.h"

#include "platform/util.h"
#include "settings.h"

#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SPACE " \t\r\n"
#define UTF8_MARK "\xef\xbb\xbf"

static char *trim(char *text)
{
    text += strspn(text, SPACE);
    for (size_t length = strlen(text); length && strchr(SPACE, text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* Within a word, these characters may be part of a secret. */
static void cut_comment(char *line)
{
    for (char *at = line; (at = strpbrk(at, "#;")); at++) {
        if (at == line || strchr(SPACE, at[-1])) {
            *at = '\0';
            return;
        }
    }
}

static bool is_heading_of(char *heading, const char *name)
{
    heading[strcspn(heading, "]")] = '\0';
    heading = trim(heading + 1);
    size_t word = strcspn(heading, SPACE);
    if (heading[word] && word == strlen("profile") && !strncasecmp(heading, "profile", word))
        heading = trim(heading + word);
    return !strcmp(heading, name);
}

/* No credential or region holds a quote or anything but ASCII, so neither can be meant. */
static tl_status set_field(char **field, const char *name, char *value, const char *path)
{
    size_t length = strlen(value);
    if (length >= 2 && strchr("\"'", *value) && value[length - 1] == *value) {
        value[length - 1] = '\0';
        value++;
    }
    for (const char *at = value; *at; at++) {
        if ((unsigned char)*at > '~')
            return FAIL(TL_ERR_INVALID,
                        "%s in '%s' holds a character outside ASCII, such as a "
                        "no-break space; type it again",
                        name, path);
    }
    secret_free(setting_take(field));
    return setting_default(field, value, path);
}

static tl_status read_field(char *line, const char *path, char **fields, size_t first_field)
{
    static const char *const names[PROFILE_FIELDS] = {"aws_access_key_id", "aws_secret_access_key",
                                                      "aws_session_token", "region"};
    char *separator = strpbrk(line, "=:");
    if (!separator)
        return TL_OK;
    *separator = '\0';
    const char *name = trim(line);
    for (size_t i = first_field; i < PROFILE_FIELDS; i++) {
        if (!strcasecmp(name, names[i]))
            return set_field(&fields[i], names[i], trim(separator + 1), path);
    }
    return TL_OK;
}

static tl_status read_file(const char *path, const char *name, char **fields, bool *is_found)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        return errno == ENOENT || errno == ENOTDIR
                   ? TL_OK
                   : FAIL(TL_ERR_INVALID, "cannot read '%s': %m", path);
    }
    size_t first_field = fields[PROFILE_ACCESS_KEY] ? PROFILE_REGION : 0, capacity = 0;
    char *buffer = NULL;
    bool is_inside = false;
    tl_status status = TL_OK;
    while (!status && getline(&buffer, &capacity, file) > 0) {
        char *line = buffer + (strncmp(buffer, UTF8_MARK, 3) ? 0 : 3);
        cut_comment(line);
        line = trim(line);
        if (!strncmp(line, "\xff\xfe", 2) || !strncmp(line, "\xfe\xff", 2))
            status = FAIL(TL_ERR_INVALID, "'%s' is in UTF-16; save it as UTF-8", path);
        else if (*line == '[')
            *is_found |= is_inside = is_heading_of(line, name);
        else if (is_inside)
            status = read_field(line, path, fields, first_field);
    }
    if (!status && ferror(file))
        status = FAIL(TL_ERR_INVALID, "cannot read '%s': %m", path);
    if (buffer)
        explicit_bzero(buffer, capacity);
    free(buffer);
    fclose(file);
    return status;
}

static void add_home(struct string *path)
{
    const char *home = secure_getenv("HOME");
    struct passwd entry, *found = NULL;
    char space[4 * KIB];
    if (!home && !getpwuid_r(geteuid(), &entry, space, sizeof space, &found) && found)
        home = found->pw_dir;
    string_add(path, "%s", home ? home : "");
}

static tl_status read_shared_file(const char *variable, const char *usual_path, const char *name,
                                  char **fields, bool *is_found)
{
    char *chosen = NULL;
    tl_status status = setting_from_environment(&chosen, variable);
    const char *given = chosen ? chosen : usual_path;
    struct string path = {0};
    if (!strncmp(given, "~/", 2)) {
        add_home(&path);
        given++;
    }
    string_add(&path, "%s", given);
    if (!status)
        status = path.is_broken ? FAIL_NO_MEMORY("a path")
                                : read_file(path.data, name, fields, is_found);
    string_free(&path);
    free(chosen);
    return status;
}

tl_status profile_read(const char *name, char *fields[PROFILE_FIELDS], bool *is_found)
{
    tl_status status = read_shared_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name,
                                        fields, is_found);
    char *region = setting_take(&fields[PROFILE_REGION]);
    if (!status)
        status = read_shared_file("AWS_CONFIG_FILE", "~/.aws/config", name, fields, is_found);
    if (region) {
        free(fields[PROFILE_REGION]);
        fields[PROFILE_REGION] = region;
    }
    return status;
}
