/* NIXL's TOML file. Its settings are keys before the first table, whose values are strings,
 * numbers, booleans or arrays of those. An array becomes a list with commas. Other keys may have
 * any value. */
#include "agent.h"
#include "settings.h"

#include <strings.h>
#include <unistd.h>

#define SPACE " \t\r\n\v\f"
#define MOST_BYTES MIB
#define SYSTEM_FILE "/etc/nixl.cfg"
#define BARE_KEY "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."

nx_text trimmed(const char *text)
{
    nx_text rest = {text ? text + strspn(text, SPACE) : ""};
    for (rest.size = strlen(rest.bytes); rest.size && strchr(SPACE, rest.bytes[rest.size - 1]);)
        rest.size--;
    return rest;
}

bool is_one_of(nx_text text, const char *words)
{
    for (size_t size; (size = strcspn(words, " ")); words += size + (words[size] == ' ')) {
        if (size == text.size && !strncasecmp(words, text.bytes, size))
            return true;
    }
    return false;
}

struct parser {
    const char *at;
    char text[SETTING_SIZE]; /* the key or value that is being read */
    size_t size;
    bool is_unusable; /* too long, or with an escape that no setting needs */
};

static void put(struct parser *parser, char letter)
{
    if (parser->size < sizeof parser->text - 1)
        parser->text[parser->size++] = letter;
    else
        parser->is_unusable = true;
}

static bool skip(struct parser *parser, const char *expected)
{
    bool is_there = !strncmp(parser->at, expected, strlen(expected));
    parser->at += is_there ? strlen(expected) : 0;
    return is_there;
}

/* Comments count as space. */
static void skip_space(struct parser *parser, bool crosses_lines)
{
    for (const char *start = NULL; start != parser->at;) {
        start = parser->at;
        parser->at += strspn(parser->at, crosses_lines ? SPACE : " \t\r");
        if (*parser->at == '#')
            parser->at = strchrnul(parser->at, '\n');
    }
}

static void read_escape(struct parser *parser)
{
    static const char escapes[] = "\"\\nrt", meanings[] = "\"\\\n\r\t";
    size_t space = strspn(parser->at, SPACE); /* a line that goes on */
    const char *escape = *parser->at ? strchr(escapes, *parser->at) : NULL;
    if (escape)
        put(parser, meanings[escape - escapes]);
    parser->is_unusable |= !escape && !space;
    parser->at += escape ? 1 : space;
}

static bool read_string(struct parser *parser)
{
    char quote[4] = {*parser->at, *parser->at, *parser->at};
    if (!skip(parser, quote)) {
        quote[1] = '\0';
        parser->at++;
    }
    /* A long string may have quotes just before its closing three. */
    while ((quote[1] && strspn(parser->at, quote) > 3) || !skip(parser, quote)) {
        if (!*parser->at || (*parser->at == '\n' && !quote[1]))
            return false;
        if (*quote == '"' && skip(parser, "\\"))
            read_escape(parser);
        else
            put(parser, *parser->at++);
    }
    return true;
}

static bool is_at_string(const struct parser *parser)
{
    return *parser->at == '"' || *parser->at == '\'';
}

static bool read_key(struct parser *parser)
{
    for (parser->size = 0; !skip(parser, "="); skip_space(parser, false)) {
        if (*parser->at && strchr(BARE_KEY, *parser->at))
            put(parser, *parser->at++);
        else if (!is_at_string(parser) || !read_string(parser))
            return false;
    }
    return true;
}

/* Reads to the end of the line on which all brackets are closed. */
static bool read_value(struct parser *parser)
{
    skip_space(parser, false);
    const char *start = parser->at;
    ptrdiff_t depth = 0;
    parser->size = parser->is_unusable = 0;
    for (; *parser->at && *parser->at != '\n' && depth >= 0; skip_space(parser, depth)) {
        if (is_at_string(parser)) {
            if (!read_string(parser))
                return false;
        } else if (strchr("[]{}", *parser->at)) {
            depth += strchr("[{", *parser->at++) ? 1 : -1;
        } else if (!strchr("0123456789", *start) || !skip(parser, "_")) { /* as in 9_090 */
            put(parser, *parser->at++);
        }
    }
    parser->size -= *start == '[' && parser->size && parser->text[parser->size - 1] == ',';
    parser->text[parser->size] = '\0';
    if (!strncmp(start, "0x", 2))
        snprintf(parser->text, sizeof parser->text, "%llu", strtoull(parser->text, NULL, 16));
    return parser->at != start && !depth;
}

/* Reads every key, so that a damaged file is refused whichever setting is asked for. */
static bool find_key(struct parser *parser, const char *name, char value[SETTING_SIZE])
{
    skip(parser, "\xef\xbb\xbf");
    for (skip_space(parser, true); *parser->at && *parser->at != '['; skip_space(parser, true)) {
        if (!read_key(parser))
            return false;
        bool is_wanted = parser->size == strlen(name) && !memcmp(parser->text, name, parser->size);
        if (!read_value(parser) || (is_wanted && parser->is_unusable))
            return false;
        nx_text found = trimmed(parser->text);
        if (is_wanted)
            snprintf(value, SETTING_SIZE, "%.*s", (int)found.size, found.bytes);
    }
    return true;
}

static nx_status parse(const char *path, const char *text, const char *name, char *value)
{
    struct parser parser = {text};
    if (find_key(&parser, name, value))
        return NX_SUCCESS;
    size_t line = 1;
    for (; text < parser.at; text++)
        line += *text == '\n';
    return REFUSE(NX_ERR_UNKNOWN,
                  "line %zu of NIXL's TOML file %s is not KEY = VALUE, or has a setting with a "
                  "\\u escape or of %d bytes or more",
                  line, path, SETTING_SIZE);
}

static nx_status read_file(const char *path, const char *name, char *value)
{
    FILE *file = fopen(path, "re");
    char *text = file ? malloc(MOST_BYTES + 1) : NULL;
    size_t size = text ? fread(text, 1, MOST_BYTES + 1, file) : 0;
    nx_status status;
    if (!text || ferror(file)) {
        status = REFUSE(NX_ERR_UNKNOWN, "cannot read NIXL's TOML file %s: %m", path);
    } else if (size > MOST_BYTES || memchr(text, 0, size)) {
        status = REFUSE(NX_ERR_UNKNOWN, "NIXL's TOML file %s is not UTF-8 of up to 1 MiB", path);
    } else {
        text[size] = '\0';
        status = parse(path, text, name, value);
    }
    free(text);
    if (file)
        fclose(file);
    return status;
}

nx_status config_get(const char *name, char value[SETTING_SIZE])
{
    nx_text given = trimmed(secure_getenv(name)),
            named = trimmed(secure_getenv("NIXL_CONFIG_FILE"));
    if (given.size >= SETTING_SIZE)
        return REFUSE(NX_ERR_UNKNOWN, "%s has more than %d bytes", name, SETTING_SIZE - 1);
    snprintf(value, SETTING_SIZE, "%.*s", (int)given.size, given.bytes);
    if (given.size)
        return NX_SUCCESS;
    char path[PATH_MAX + 1];
    if (named.size) {
        snprintf(path, sizeof path, "%.*s", (int)named.size, named.bytes);
        return read_file(path, name, value);
    }
    snprintf(path, sizeof path, "%s/.nixl.cfg", secure_getenv("HOME") ?: "");
    const char *usual = access(path, F_OK) ? SYSTEM_FILE : path;
    return access(usual, F_OK) ? NX_SUCCESS : read_file(usual, name, value);
}
