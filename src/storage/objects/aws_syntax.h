/* Checks an AWS profile file's lines, and rewrites them for aws-c-sdkutils.
 *
 * That parser skips whatever it does not know, including much that Python's SDK takes: indented
 * lines, capitals in a key, ":" for "=", and most characters in a profile's name. A skipped line
 * can change who signs, so each is either put in a form that it knows, or refused. So is whatever
 * the SDKs read differently from one another.
 */
#pragma once

#include "encoding.h"

/* The one key whose value is percent-encoded, since the parser would cut a command at " #". */
#define COMMAND_KEY "credential_process"

/* Overwrites `text`. Profiles' names come out percent-encoded. Errors give a line's number. */
tl_status aws_syntax_rewrite(char *text, bool is_config, struct string *rewritten);
