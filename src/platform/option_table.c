#include "platform/option_table.h"

#include "platform/text.h"

#include <stdlib.h>
#include <string.h>

static tl_status check_name(const struct option_table *table, const char *name)
{
    char known[512] = "";
    for (size_t i = 0; i < table->count; i++) {
        if (text_matches(name, table->specs[i].name))
            return TL_OK;
        text_append(known, sizeof known, "%s%s", i ? ", " : "", table->specs[i].name);
    }
    if (table->owner)
        return FAIL(TL_ERR_INVALID, "%s: %s's options are %s", name, table->owner, known);
    return FAIL(TL_ERR_INVALID, "there is no option '%s'; there are %s", name, known);
}

static tl_status parse_number(const struct option_spec *spec, const char *text, void *field)
{
    uint64_t number = 0;
    tl_status status = spec->type == OPTION_CHOICE
                           ? text_to_choice(text, spec->choices, &number)
                           : text_to_integer(text, spec->least, spec->most, &number);
    if (spec->size == sizeof(uint16_t))
        *(uint16_t *)field = (uint16_t)number;
    else if (spec->size == sizeof(uint32_t))
        *(uint32_t *)field = (uint32_t)number;
    else
        *(uint64_t *)field = number;
    return status;
}

static tl_status parse_value(const struct option_spec *spec, const char *text, void *field)
{
    switch (spec->type) {
    case OPTION_CUSTOM:
        return spec->parse(text, field);
    case OPTION_PATH:
        return text_to_path(text, field);
    case OPTION_SWITCH:
        return text_to_switch(text, field);
    case OPTION_INTEGER:
    case OPTION_CHOICE:
        return parse_number(spec, text, field);
    default:
        return (*(char **)field = strdup(text)) ? TL_OK : FAIL_NO_MEMORY("an option");
    }
}

static tl_status parse_option(const struct option_spec *spec, const tl_option *given, size_t count,
                              void *field)
{
    const char *source = spec->name, *value = NULL;
    for (size_t i = 0; i < count; i++) {
        if (text_matches(given[i].name, spec->name))
            value = given[i].value;
    }
    if (text_matches(value, "") && spec->variable)
        value = getenv(source = spec->variable);
    if (text_matches(value, ""))
        value = spec->fallback;
    if (!value)
        return TL_OK;
    if (spec->type == OPTION_LINE)
        return text_default(field, value, source);
    char *text = text_trimmed(value);
    tl_status status = text ? parse_value(spec, text, field) : FAIL_NO_MEMORY("an option");
    text_wipe(text);
    return status ? FAIL(status, "%s: %s", source, tl_last_error()) : TL_OK;
}

tl_status option_table_parse(const struct option_table *table, const tl_option *given, size_t count,
                             void *result)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++)
        status = check_name(table, given[i].name ?: "");
    for (size_t i = 0; i < table->count && !status; i++) {
        const struct option_spec *spec = &table->specs[i];
        status = parse_option(spec, given, count, (char *)result + spec->offset);
    }
    return status;
}

void option_table_free(const struct option_table *table, void *result)
{
    for (const struct option_spec *spec = table->specs; spec < table->specs + table->count;
         spec++) {
        if (spec->type == OPTION_TEXT || spec->type == OPTION_LINE || spec->type == OPTION_PATH)
            text_wipe(text_take((void *)((char *)result + spec->offset)));
    }
}
