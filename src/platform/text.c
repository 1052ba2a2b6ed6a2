#include "platform/text.h"

#include "platform/util.h"

#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SPACE " \t\r\n"

struct unit {
    const char *name;
    uint64_t factor;
};

static size_t length_without_trailing_space(const char *text)
{
    size_t length = strlen(text);
    while (length && strchr(SPACE, text[length - 1]))
        length--;
    return length;
}

bool text_next_item(const char **list, char *item, size_t capacity)
{
    *list += strspn(*list, "," SPACE);
    size_t length = strcspn(*list, "," SPACE);
    snprintf(item, capacity, "%.*s", (int)MIN(length, capacity), *list);
    *list += length;
    return length > 0;
}

char *text_trimmed(const char *text)
{
    text = text ? text + strspn(text, SPACE) : "";
    return strndup(text, length_without_trailing_space(text));
}

bool text_matches(const char *text, const char *word)
{
    text = text ? text + strspn(text, SPACE) : "";
    size_t length = length_without_trailing_space(text);
    return strlen(word) == length && !strncasecmp(text, word, length);
}

static bool has_control_character(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if ((unsigned char)text[i] < ' ' || text[i] == '\x7f')
            return true;
    }
    return false;
}

tl_status text_default(char **value, const char *text, const char *source)
{
    if (*value || !text || text_matches(text, ""))
        return TL_OK;
    text += strspn(text, SPACE);
    if (has_control_character(text, length_without_trailing_space(text)))
        return FAIL(TL_ERR_INVALID, "%s holds a line break or another control character", source);
    return (*value = text_trimmed(text)) ? TL_OK : FAIL_NO_MEMORY("an option");
}

void text_lower(char *text)
{
    for (; *text; text++)
        *text = (char)(*text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text);
}

char *text_take(char **text)
{
    char *taken = *text;
    *text = NULL;
    return taken;
}

void text_wipe(char *text)
{
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}

tl_status text_to_choice(const char *text, const char *const *choices, uint64_t *index)
{
    char list[256] = "";
    for (*index = 0; choices[*index]; ++*index) {
        if (text_matches(text, choices[*index]))
            return TL_OK;
        const char *separator = choices[*index + 1] ? ", " : " or ";
        text_append(list, sizeof list, "%s%s", *index ? separator : "", choices[*index]);
    }
    return FAIL(TL_ERR_INVALID, "'%s' is not %s", text, list);
}

tl_status text_to_path(const char *text, char **path)
{
    if (strstr(text, "-----BEGIN")) /* a private key must not be quoted below */
        return FAIL(TL_ERR_INVALID, "give the path of a file, not what is in it");
    char folder[PATH_MAX] = "", *absolute;
    if (access(text, R_OK) != 0 || (*text != '/' && !getcwd(folder, sizeof folder)))
        return FAIL(TL_ERR_INVALID, "cannot read '%s': %m", text);
    if (asprintf(&absolute, "%s%s%s", folder, *folder ? "/" : "", text) < 0)
        return FAIL_NO_MEMORY("a path");
    *path = absolute;
    return TL_OK;
}

/* A decimal number and one of `units`, which must come to a whole number. Not strtod(), whose
 * decimal point follows the program's locale. */
static bool to_quantity(const char *text, const struct unit *units, uint64_t *value)
{
    text += strspn(text, SPACE);
    unsigned __int128 digits = 0;
    uint64_t divisor = 1;
    size_t digit_count = 0;
    for (bool in_fraction = false; digit_count < 19; text++) {
        if (*text >= '0' && *text <= '9') {
            digits = 10 * digits + (unsigned)(*text - '0');
            divisor *= in_fraction ? 10 : 1;
            digit_count++;
        } else if (*text == '.' && !in_fraction) {
            in_fraction = true;
        } else {
            break;
        }
    }
    for (; digit_count && units->name; units++) {
        if (!text_matches(text, units->name))
            continue;
        digits *= units->factor;
        *value = (uint64_t)(digits / divisor);
        return digits % divisor == 0 && digits / divisor <= INT64_MAX;
    }
    return false;
}

tl_status text_to_integer(const char *text, uint64_t least, uint64_t most, uint64_t *value)
{
    static const struct unit plain[] = {{"", 1}, {0}};
    /* "1.000" is a thousand in much of the world. */
    if (!strchr(text, '.') && to_quantity(text, plain, value) && *value >= least && *value <= most)
        return TL_OK;
    return FAIL(TL_ERR_INVALID, "'%s' is not a whole number from %" PRIu64 " to %" PRIu64, text,
                least, most);
}

tl_status text_to_ports(const char *text, struct port_range *ports)
{
    static const char *const separators[] = {"-", ":", "..", "\xe2\x80\x93" /* an en dash */};
    const char *end = text + strspn(text, SPACE "0123456789"), *second = text;
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        if (!strncmp(end, separators[i], strlen(separators[i])))
            second = end + strlen(separators[i]);
    }
    char head[32];
    uint64_t first, last;
    if (snprintf(head, sizeof head, "%.*s", (int)(end - text), text) >= (int)sizeof head ||
        text_to_integer(head, 0, UINT16_MAX, &first) ||
        text_to_integer(second, first, first ? UINT16_MAX : 0, &last) || (*end && second == text))
        return FAIL(TL_ERR_INVALID,
                    "'%s' is not a port from 0 to 65535, or a rising range such as 7600-7607",
                    text);
    *ports = (struct port_range){(uint16_t)first, (uint16_t)last};
    return TL_OK;
}

tl_status text_to_switch(const char *text, bool *is_on)
{
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1", NULL};
    uint64_t index;
    if (text_to_choice(text, words, &index))
        return FAIL(TL_ERR_INVALID, "'%s' is not on or off", text);
    *is_on = index % 2;
    return TL_OK;
}

tl_status text_to_bytes(const char *text, uint64_t *bytes)
{
    static const struct unit binary[] = {{"", 1},      {"b", 1},    {"k", KIB},   {"ki", KIB},
                                         {"kib", KIB}, {"m", MIB},  {"mi", MIB},  {"mib", MIB},
                                         {"g", GIB},   {"gi", GIB}, {"gib", GIB}, {0}};
    static const struct unit ambiguous[] = {{"kb", KIB}, {"mb", MIB}, {"gb", GIB}, {0}};
    if (to_quantity(text, binary, bytes))
        return TL_OK;
    if (to_quantity(text, ambiguous, bytes))
        return FAIL(TL_ERR_INVALID,
                    "'%s' may count in 1000s or in 1024s; use KiB, MiB, GiB or plain bytes", text);
    return FAIL(TL_ERR_INVALID, "'%s' is not a size such as 4096, 64k or 1.5GiB", text);
}

tl_status text_to_duration(const char *text, int64_t *duration)
{
    static const struct unit units[] = {
        {"", SECOND},       {"s", SECOND},        {"sec", SECOND},      {"ms", MILLISECOND},
        {"m", 60 * SECOND}, {"min", 60 * SECOND}, {"h", 3600 * SECOND}, {0}};
    uint64_t value;
    if (!to_quantity(text, units, &value))
        return FAIL(TL_ERR_INVALID, "'%s' is not a duration such as 30s, 500ms or 2m", text);
    *duration = (int64_t)value;
    return TL_OK;
}

void text_append(char *buffer, size_t capacity, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer + used, capacity - used, format, arguments);
    va_end(arguments);
}

size_t text_utf8_size(const char *text)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    size_t size = (size_t)__builtin_clz(~((uint32_t)*bytes << 24));
    if (size < 2 || size > 4)
        return size == 0;
    uint32_t code = *bytes & 0x7fU >> size;
    for (size_t i = 1; i < size; i++) {
        if (bytes[i] >> 6 != 2)
            return 0;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    return code < least[size] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : size;
}

bool text_is_name(const char *name, size_t length)
{
    return length > 0 && length <= TL_MAX_NAME && !has_control_character(name, length);
}
