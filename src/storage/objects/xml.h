/* Reads elements of a server's XML reply, with expat. A document type is refused, so no entity can
 * be declared, expanded or fetched. A reply that is cut short is read as far as it goes.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether `xml` holds a whole element called `name`. Unless `capacity` is 0, `value` gets the text
 * of the first one, or "" if there is none or it is too long. Overwrites control characters in
 * `xml`. */
bool xml_find(char *xml, const char *name, char *value, size_t capacity);
