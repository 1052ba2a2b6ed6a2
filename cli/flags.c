#include "flags.h"

#include "platform/text.h"

#include <assert.h>
#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define MAX_FLAGS 128
#define FIRST_CODE 256 /* getopt_long() gives a flag's number plus this, above any character */
#define NAME_SIZE 64

struct parser {
    struct flag *flags[MAX_FLAGS];
    struct option options[MAX_FLAGS + 1];
    char typed[NAME_SIZE]; /* the latest flag, without its value */
};

/* Normalises a flag, and returns whether it lost the prefix "no", which no flag's name has. */
static bool respell(char *word)
{
    char *name = word + strspn(word, "-");
    for (char *letter = name; *letter && *letter != '='; letter++)
        *letter = (char)(*letter == '-' ? '_' : tolower((unsigned char)*letter));
    if (strncmp(name, "no", 2) != 0)
        return false;
    const char *rest = name + 2 + (name[2] == '_');
    memmove(name, rest, strlen(rest) + 1);
    return true;
}

static tl_status read_switch(const char *typed, bool is_negated, char **value, char **argv)
{
    bool is_on = !is_negated;
    if (optarg && (is_negated || text_to_switch(optarg, &is_on)))
        return FAIL(TL_ERR_INVALID, "%s takes %s", typed,
                    is_negated ? "no value" : "true or false");
    if (!optarg && !is_negated && argv[optind] && !text_to_switch(argv[optind], &is_on))
        optind++;
    *value = is_on ? "on" : NULL;
    return TL_OK;
}

static tl_status read_flag(struct parser *parser, int argc, char **argv)
{
    char *word = argv[optind], *typed = parser->typed;
    if (*word != '-' || !word[strspn(word, "-")])
        return *typed ? FAIL(TL_ERR_INVALID, "a stray word follows %s; see --help", typed)
                      : FAIL(TL_ERR_INVALID, "unexpected '%s'; see --help", word);
    snprintf(typed, NAME_SIZE, "%.*s", (int)strcspn(word, "= "), word);
    bool is_negated = respell(word);
    int code = getopt_long_only(argc, argv, "+:", parser->options, NULL);
    if (code < FIRST_CODE && code != ':')
        return FAIL(TL_ERR_INVALID, "'%s' is not an option; see --help", typed);
    if (code == ':' || (optarg && !strncmp(optarg, "--", 2) && !strchr(word, '=')))
        return FAIL(TL_ERR_INVALID, "%s needs a value", typed);
    struct flag *flag = parser->flags[code - FIRST_CODE];
    flag->word = word;
    if (flag->kind == FLAG_SWITCH)
        return read_switch(typed, is_negated, &flag->argument, argv);
    flag->argument = optarg;
    return is_negated ? FAIL(TL_ERR_INVALID, "'%s' is not an option; see --help", typed) : TL_OK;
}

static tl_status to_choice(const char *const *choices, const char *text, uint64_t *number)
{
    char list[128] = "";
    for (*number = 0; choices[*number]; ++*number) {
        if (text_matches(text, choices[*number]))
            return TL_OK;
        text_append(list, sizeof list, "%s%s", *number ? ", " : "", choices[*number]);
    }
    return FAIL(TL_ERR_INVALID, "'%s' is not supported; choose from %s", text, list);
}

static tl_status to_number(const struct flag *flag, const char *text, uint64_t *number)
{
    int64_t duration = 0;
    tl_status status = TL_OK;
    switch (flag->kind) {
    case FLAG_CHOICE:
        return to_choice(flag->choices, text, number);
    case FLAG_COUNT:
        return text_to_integer(text, flag->least, flag->most, number);
    case FLAG_BYTES:
        status = text_to_bytes(text, number);
        return status || *number ? status : FAIL(TL_ERR_INVALID, "the least is one byte");
    case FLAG_DURATION:
        status = text_to_duration(text, &duration);
        *number = (uint64_t)duration;
        return status;
    default:
        *number = true;
        return TL_OK;
    }
}

static tl_status store_value(const struct flag *flag)
{
    const char *usual = flag->usual ?: "";
    if (flag->refusal && flag->argument && strcasecmp(flag->argument, usual) != 0)
        return FAIL(TL_ERR_UNSUPPORTED, "--%s%s%s is not supported: %s", flag->name,
                    *usual ? " other than " : "", usual, flag->refusal);
    if (flag->text)
        *flag->text = flag->argument;
    uint64_t number = 0;
    const char *text = flag->argument ?: flag->usual;
    tl_status status = text ? to_number(flag, text, flag->number ?: &number) : TL_OK;
    return status ? FAIL(status, "--%s: %s", flag->name, tl_last_error()) : TL_OK;
}

tl_status flags_read(struct flag *const *tables, int argc, char **argv)
{
    struct parser parser = {0};
    int count = 0;
    for (; *tables; tables++) {
        for (struct flag *flag = *tables; flag->name; flag++, count++) {
            assert(count < MAX_FLAGS);
            int argument = flag->kind == FLAG_SWITCH ? optional_argument : required_argument;
            parser.flags[count] = flag;
            parser.options[count] = (struct option){flag->name, argument, NULL, FIRST_CODE + count};
        }
    }
    tl_status status = TL_OK;
    while (!status && optind < argc)
        status = read_flag(&parser, argc, argv);
    for (int i = 0; i < count && !status; i++)
        status = store_value(parser.flags[i]);
    return status;
}

const char *flags_first_given(struct flag *const *tables)
{
    for (; *tables; tables++) {
        for (const struct flag *flag = *tables; flag->name; flag++) {
            if (flag->word)
                return flag->name;
        }
    }
    return NULL;
}
