/* AWS's files are read as people save them: with CRLF, a byte order mark, comments and stray space.
 * The three parts of a credential always come from one file. No line is ever quoted in an error.
 */
#include "platform/fd.h"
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

/* The search of one file for one section. */
struct reader {
    const char *kind, *name; /* as in the heading "[kind name]", whose first word may be missing */
    char *fields[PROFILE_FIELDS];
    bool is_found;
    const char *path;
    /* A name without a value, such as "s3 =", owns the lines below it that are indented further. */
    char owner[32];
    size_t owner_indent;
};

static char *trim(char *text)
{
    text += strspn(text, SPACE);
    for (size_t length = strlen(text); length && strchr(SPACE, text[length - 1]);)
        text[--length] = '\0';
    return text;
}

/* Within a word, # and ; may be part of a secret. */
static void cut_comment(char *line)
{
    for (char *at = line; (at = strpbrk(at, "#;")); at++) {
        if (at == line || strchr(SPACE, at[-1])) {
            *at = '\0';
            return;
        }
    }
}

static bool is_wanted_heading(const struct reader *reader, char *heading)
{
    heading[strcspn(heading, "]")] = '\0';
    heading = trim(heading + 1);
    size_t word = strcspn(heading, SPACE);
    if (heading[word] && word == strlen(reader->kind) && !strncasecmp(heading, reader->kind, word))
        heading = trim(heading + word);
    return !strcmp(heading, reader->name);
}

/* No field holds a quote or anything but ASCII, so neither can be meant. */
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
    text_wipe(text_take(field));
    return text_default(field, value, path);
}

static tl_status read_field(struct reader *reader, char *line)
{
    static const char *const names[PROFILE_FIELDS] = {
        "aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region",
        "endpoint_url",      "s3.endpoint_url",       "services"};
    size_t indent = strspn(line, SPACE);
    char *separator = strpbrk(line, "=:");
    if (!separator)
        return TL_OK;
    *separator = '\0';
    if (indent <= reader->owner_indent)
        *reader->owner = '\0';
    char name[64], *value = trim(separator + 1);
    snprintf(name, sizeof name, "%s%s", reader->owner, trim(line));
    for (size_t i = 0; i < PROFILE_FIELDS; i++) {
        if (!strcasecmp(name, names[i]))
            return set_field(&reader->fields[i], names[i], value, reader->path);
    }
    if (!*value && !*reader->owner) {
        snprintf(reader->owner, sizeof reader->owner, "%.30s.", name);
        reader->owner_indent = indent;
    }
    return TL_OK;
}

static tl_status read_file(struct reader *reader, const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        /* A denial may be passed over, and the endpoint with it; a transient failure must not
         * be. */
        tl_status status = fd_is_shortage(errno) || errno == ENOMEM ? TL_ERR_SYSTEM : TL_ERR_DENIED;
        return errno == ENOENT || errno == ENOTDIR ? TL_OK
                                                   : FAIL(status, "cannot read '%s': %m", path);
    }
    reader->path = path;
    size_t capacity = 0;
    char *buffer = NULL;
    bool is_inside = false;
    tl_status status = TL_OK;
    while (!status && getline(&buffer, &capacity, file) > 0) {
        char *line = buffer + (strncmp(buffer, UTF8_MARK, 3) ? 0 : 3);
        cut_comment(line);
        char *text = trim(line);
        if (!strncmp(text, "\xff\xfe", 2) || !strncmp(text, "\xfe\xff", 2)) {
            status = FAIL(TL_ERR_INVALID, "'%s' is in UTF-16; save it as UTF-8", path);
        } else if (*text == '[') {
            reader->is_found |= is_inside = is_wanted_heading(reader, text);
            *reader->owner = '\0';
        } else if (is_inside) {
            status = read_field(reader, line);
        }
    }
    if (!status && ferror(file))
        status = FAIL(TL_ERR_DENIED, "cannot read '%s': %m", path);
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
    string_add(path, "%s", home ?: "");
}

static tl_status read_shared_file(struct reader *reader, const char *variable,
                                  const char *usual_path)
{
    char *chosen = NULL;
    tl_status status = setting_from_environment(&chosen, variable);
    const char *given = chosen ?: usual_path;
    struct string path = {0};
    if (!strncmp(given, "~/", 2)) {
        add_home(&path);
        given++;
    }
    string_add(&path, "%s", given);
    if (!status)
        status = path.is_broken ? FAIL_NO_MEMORY("a path") : read_file(reader, path.data);
    string_free(&path);
    free(chosen);
    return status;
}

static tl_status read_config(struct reader *reader)
{
    return read_shared_file(reader, "AWS_CONFIG_FILE", "~/.aws/config");
}

static tl_status read_services(char **fields)
{
    struct reader reader = {.kind = "services", .name = fields[PROFILE_SERVICES]};
    tl_status status = read_config(&reader);
    if (!status && !reader.is_found)
        status = FAIL(TL_ERR_INVALID, "AWS's config file has no [services %s]", reader.name);
    fields[PROFILE_S3_ENDPOINT] = text_take(&reader.fields[PROFILE_S3_ENDPOINT]);
    settings_free(reader.fields, PROFILE_FIELDS);
    return status;
}

tl_status profile_read(const char *name, char *fields[PROFILE_FIELDS], bool *is_found)
{
    struct reader first = {.kind = "profile", .name = name}, second = first;
    tl_status status = read_shared_file(&first, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
                           ?: read_config(&second);
    *is_found = first.is_found || second.is_found;
    bool has_credential = first.fields[PROFILE_ACCESS_KEY];
    for (size_t i = 0; i < PROFILE_FIELDS; i++) {
        bool is_first = i < PROFILE_REGION ? has_credential : first.fields[i] != NULL;
        fields[i] = text_take(is_first ? &first.fields[i] : &second.fields[i]);
    }
    settings_free(first.fields, PROFILE_FIELDS);
    settings_free(second.fields, PROFILE_FIELDS);
    if (!status && fields[PROFILE_SERVICES] && !fields[PROFILE_S3_ENDPOINT])
        status = read_services(fields);
    return status;
}
