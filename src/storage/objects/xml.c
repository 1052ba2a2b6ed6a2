/* Reads elements of a server's XML reply, with expat. A document type is refused, so no entity can
 * be declared, expanded or fetched. A reply that is cut short is read as far as it goes.
 */
#include "encoding.h"

#include <expat.h>
#include <stdlib.h>
#include <string.h>

struct search {
    XML_Parser parser;
    const char *name;
    char *value;
    size_t capacity, length; /* the length counts on past the capacity */
    bool is_inside, is_found;
};

static void on_doctype(void *context, const char *name, const char *system_id,
                       const char *public_id, int has_subset)
{
    (void)name, (void)system_id, (void)public_id, (void)has_subset;
    XML_StopParser(((struct search *)context)->parser, XML_FALSE);
}

static void on_start(void *context, const char *name, const char **attributes)
{
    (void)attributes;
    struct search *search = context;
    search->is_inside |= !strcmp(name, search->name);
}

static void on_text(void *context, const char *text, int length)
{
    struct search *search = context;
    if (search->is_inside && (search->length += (size_t)length) < search->capacity)
        memcpy(search->value + search->length - length, text, (size_t)length);
}

static void on_end(void *context, const char *name)
{
    struct search *search = context;
    if (!strcmp(name, search->name)) {
        search->is_found = true;
        XML_StopParser(search->parser, XML_FALSE);
    }
}

/* S3 repeats an object's key in its replies. A key may hold control characters, which XML forbids
 * both raw and as references such as "&#x1;". */
static void mask_control_characters(char *xml)
{
    for (; *xml; xml++) {
        long code = (unsigned char)*xml;
        if (xml[0] == '&' && xml[1] == '#')
            code = xml[2] == 'x' ? strtol(xml + 3, NULL, 16) : strtol(xml + 2, NULL, 10);
        if (code < ' ' && code != '\t' && code != '\n' && code != '\r')
            *xml = '?';
    }
}

bool xml_find(char *xml, const char *name, char *value, size_t capacity)
{
    struct search search = {*xml ? XML_ParserCreate(NULL) : NULL, name, value, capacity};
    if (search.parser) {
        mask_control_characters(xml);
        XML_SetUserData(search.parser, &search);
        XML_SetStartDoctypeDeclHandler(search.parser, on_doctype);
        XML_SetElementHandler(search.parser, on_start, on_end);
        XML_SetCharacterDataHandler(search.parser, on_text);
        XML_Parse(search.parser, xml, (int)strlen(xml), XML_TRUE);
        XML_ParserFree(search.parser);
    }
    if (capacity)
        value[search.is_found && search.length < capacity ? search.length : 0] = '\0';
    return search.is_found;
}
