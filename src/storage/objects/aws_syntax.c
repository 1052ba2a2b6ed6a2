#include "aws_syntax.h"

#include "platform/util.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#define BLANK " \t"

struct rewriter {
    struct string *out;
    bool is_config;
    void *seen;        /* a tree of the sections, and of the keys in each */
    size_t section;    /* its number, from 1 */
    size_t key_indent; /* of the last key, or SIZE_MAX; deeper lines may belong to that key */
    enum { PLAIN, COMMAND, PARENT } kind; /* of the last key; a parent has no value of its own */
};

static char *trim(char *text)
{
    text += strspn(text, BLANK);
    for (size_t length = strlen(text); length && strchr(BLANK, text[length - 1]);)
        text[--length] = '\0';
    return text;
}

static int compare(const void *left, const void *right)
{
    return strcmp(left, right);
}

/* Sections are noted under the number 0. */
static tl_status note_once(struct rewriter *rewriter, size_t section, const char *name)
{
    struct string entry = {0};
    string_add(&entry, "%zu %s", section, name);
    char **node = entry.is_broken ? NULL : (char **)tsearch(entry.data, &rewriter->seen, compare);
    if (node && *node == entry.data)
        return TL_OK;
    string_free(&entry);
    return !node ? FAIL_NO_MEMORY("AWS's profiles")
                 : FAIL(TL_ERR_INVALID, "it repeats an earlier %s; remove one of the two",
                        section ? "key of its section" : "section");
}

/* NULL for a section that is no profile. */
static const char *profile_in(char *header, bool is_config)
{
    if (!is_config || !strcmp(header, "default"))
        return header;
    size_t length = strcspn(header, BLANK);
    if (length != strlen("profile") || strncmp(header, "profile", length) != 0)
        return NULL;
    char *name = trim(header + length);
    length = strlen(name);
    if (length >= 2 && strchr("\"'", *name) && name[length - 1] == *name) {
        name[length - 1] = '\0';
        name++;
    }
    return name;
}

static tl_status add_section(struct rewriter *rewriter, char *line)
{
    char *end = strchr(line, ']');
    if (!end)
        return FAIL(TL_ERR_INVALID, "its section lacks the closing ]");
    *end = '\0';
    char *header = trim(line + 1);
    if (!strcmp(header, "DEFAULT"))
        return FAIL(TL_ERR_INVALID, "only Python's SDK gives [DEFAULT] a meaning; write [default], "
                                    "or put its keys in each profile");
    const char *profile = profile_in(header, rewriter->is_config);
    struct string *out = rewriter->out;
    size_t start = out->length;
    string_add(out, "\n[%s", profile && rewriter->is_config ? "profile " : "");
    string_add_escaped(out, profile ?: header, profile ? "" : BLANK "@:+/");
    string_add(out, "]");
    rewriter->section++;
    rewriter->key_indent = SIZE_MAX;
    return out->is_broken ? TL_OK : note_once(rewriter, 0, out->data + start);
}

static void add_value(const struct rewriter *rewriter, const char *value)
{
    if (rewriter->kind == COMMAND)
        string_add_escaped(rewriter->out, value, "");
    else
        string_add(rewriter->out, "%s", value);
}

static tl_status add_setting(struct rewriter *rewriter, char *line, size_t indent)
{
    char *separator = strpbrk(line, "=:");
    bool is_deeper = indent > rewriter->key_indent;
    bool is_nested = is_deeper && rewriter->kind == PARENT;
    if (is_deeper && !is_nested && (!separator || rewriter->kind == COMMAND)) {
        add_value(rewriter, " ");
        add_value(rewriter, line);
        return TL_OK;
    }
    if (!is_ascii(line, separator ? (size_t)(separator - line) : strlen(line)))
        return FAIL(TL_ERR_INVALID, "it has a character outside ASCII, such as a no-break space or "
                                    "a byte order mark; type it again");
    if (!separator || separator == line || !rewriter->section)
        return FAIL(TL_ERR_INVALID, "it is not a [section], or a key = value below one");
    *separator = '\0';
    char *key = trim(line), *value = trim(separator + 1);
    text_lower(key);
    if (!is_nested) {
        TRY(note_once(rewriter, rewriter->section, key));
        rewriter->key_indent = indent;
        rewriter->kind = !strcmp(key, COMMAND_KEY) ? COMMAND : *value ? PLAIN : PARENT;
    }
    string_add(rewriter->out, "\n%s%s=", is_nested ? " " : "", key);
    add_value(rewriter, value);
    return TL_OK;
}

tl_status aws_syntax_rewrite(char *text, bool is_config, struct string *rewritten)
{
    struct rewriter rewriter = {rewritten, is_config, .key_indent = SIZE_MAX};
    tl_status status = TL_OK;
    size_t number = 0;
    while (*text && !status) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (strncmp(end, "\r\n", 2) ? *end != '\0' : 2);
        *end = '\0';
        number++;
        size_t indent = strspn(line, BLANK);
        line = trim(line);
        if (*line == '[')
            status = add_section(&rewriter, line);
        else if (!strchr("#;", *line)) /* nor is it empty */
            status = add_setting(&rewriter, line, indent);
    }
    tdestroy(rewriter.seen, free);
    if (status)
        return FAIL(status, "line %zu: %s", number, tl_last_error());
    return rewritten->is_broken ? FAIL_NO_MEMORY("AWS's profiles") : TL_OK;
}
