/* Reads a member of a server's JSON reply, with aws-c-common's parser. */
#include "aws_library.h"
#include "encoding.h"

#include <aws/common/json.h>

bool json_find(const char *json, const char *name, struct string *value)
{
    struct aws_json_value *root =
        aws_json_value_new_from_string(aws_default_allocator(), cursor_of(json));
    if (!root)
        return false;
    const struct aws_json_value *member = aws_json_value_get_from_object(root, cursor_of(name));
    struct aws_byte_cursor text;
    double number;
    if (member && !aws_json_value_get_string(member, &text))
        string_add(value, PRInSTR, AWS_BYTE_CURSOR_PRI(text));
    else if (member && !aws_json_value_get_number(member, &number))
        string_add(value, "%.0f", number);
    aws_json_value_destroy(root);
    return value->length && !value->is_broken;
}
