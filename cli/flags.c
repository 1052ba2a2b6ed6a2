#include "flags.h"

#include "platform/text.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* getopt_long() gives a set's place in the bits above a flag's, and both above any character. */
#define SET_SHIFT 10
#define NAME_SIZE 64

static struct option *list_options(struct flag_set *const *sets, size_t set_count)
{
    size_t count = 0;
    for (size_t set = 0; set < set_count; set++)
        count += sets[set]->count;
    struct option *options = calloc(count + 1, sizeof *options), *next = options;
    for (size_t set = 0; options && set < set_count; set++) {
        for (size_t i = 0; i < sets[set]->count; i++) {
            const struct flag *flag = &sets[set]->flags[i];
            int argument = flag->kind == FLAG_SWITCH ? optional_argument : required_argument;
            *next++ =
                (struct option){flag->name, argument, NULL, (int)((set + 1) << SET_SHIFT | i)};
        }
    }
    return options;
}

/* Returns whether it has taken a "no" off the name. No flag's own name begins so. */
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

static tl_status read_flag(struct flag_set *const *sets, const struct option *options, int argc,
                           char **argv, char typed[NAME_SIZE])
{
    char *word = argv[optind];
    if (*word != '-' || !word[strspn(word, "-")])
        return *typed ? FAIL(TL_ERR_INVALID, "a stray word follows %s; see --help", typed)
                      : FAIL(TL_ERR_INVALID, "unexpected '%s'; see --help", word);
    snprintf(typed, NAME_SIZE, "%.*s", (int)strcspn(word, "= "), word);
    bool is_negated = respell(word);
    int found = getopt_long_only(argc, argv, "+:", options, NULL);
    if (found < 1 << SET_SHIFT && found != ':')
        return FAIL(TL_ERR_INVALID, "'%s' is not an option; see --help", typed);
    if (found == ':' || (optarg && !strncmp(optarg, "--", 2) && !strchr(word, '=')))
        return FAIL(TL_ERR_INVALID, "%s needs a value", typed);
    struct flag_set *set = sets[(found >> SET_SHIFT) - 1];
    int index = found % (1 << SET_SHIFT);
    set->first = set->first ? set->first : set->flags[index].name;
    if (set->flags[index].kind == FLAG_SWITCH)
        return read_switch(typed, is_negated, &set->values[index], argv);
    set->values[index] = optarg;
    return is_negated ? FAIL(TL_ERR_INVALID, "'%s' is not an option; see --help", typed) : TL_OK;
}

static tl_status check_refusals(const struct flag_set *set)
{
    for (size_t i = 0; i < set->count; i++) {
        const struct flag *flag = &set->flags[i];
        if (flag->refusal && set->values[i] &&
            strcasecmp(set->values[i], flag->usual ? flag->usual : "") != 0)
            return FAIL(TL_ERR_UNSUPPORTED, "--%s%s%s is not supported: %s", flag->name,
                        flag->usual ? " other than " : "", flag->usual ? flag->usual : "",
                        flag->refusal);
    }
    return TL_OK;
}

tl_status flags_read(struct flag_set *const *sets, size_t set_count, int argc, char **argv)
{
    struct option *options = list_options(sets, set_count);
    if (!options)
        return FAIL_NO_MEMORY("the options");
    char typed[NAME_SIZE] = ""; /* the latest flag */
    tl_status status = TL_OK;
    while (!status && optind < argc)
        status = read_flag(sets, options, argc, argv, typed);
    free(options);
    for (size_t set = 0; set < set_count && !status; set++)
        status = check_refusals(sets[set]);
    return status;
}

static tl_status to_choice(const char *choices, const char *text, uint64_t *number)
{
    char given[CHOICE_SIZE], choice[CHOICE_SIZE];
    const char *rest = text, *list = choices;
    bool is_one_word =
        text_next_item(&rest, given, sizeof given) && !text_next_item(&rest, choice, sizeof choice);
    for (*number = 0; is_one_word && text_next_item(&list, choice, sizeof choice); ++*number) {
        if (!strcasecmp(given, choice))
            return TL_OK;
    }
    return FAIL(TL_ERR_INVALID, "'%s' is not supported; choose from %s", text, choices);
}

tl_status flag_to_number(const struct flag *flag, const char *text, uint64_t *number)
{
    text = text ? text : flag->usual;
    *number = text != NULL;
    tl_status status = TL_OK;
    if (text && flag->kind == FLAG_CHOICE)
        status = to_choice(flag->choices, text, number);
    else if (text && flag->kind == FLAG_COUNT)
        status = text_to_integer(text, flag->least, flag->most, number);
    else if (text && flag->kind == FLAG_BYTES && !(status = text_to_bytes(text, number)) &&
             !*number)
        status = FAIL(TL_ERR_INVALID, "the least is one byte");
    return status ? FAIL(status, "--%s: %s", flag->name, tl_last_error()) : TL_OK;
}

const char *flag_choice(const struct flag *flag, uint64_t number, char choice[CHOICE_SIZE])
{
    const char *list = flag->choices;
    for (uint64_t i = 0; i <= number; i++)
        text_next_item(&list, choice, CHOICE_SIZE);
    return choice;
}
