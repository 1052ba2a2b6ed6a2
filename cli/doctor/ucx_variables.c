#include "doctor/ucx_variables.h"

#include "core/settings.h"
#include "platform/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

void apply_ucx_variables(char *applied, size_t size)
{
    struct options options = {0};
    settings_for_agent(NULL, 0, RDMA_FOLDER, &options);
    for (const tl_option *at = options.at; at < options.at + options.count; at++) {
        if (!strcmp(at->name, "metrics") || !strcmp(at->name, "log")) /* these are not UCX's */
            continue;
        char variable[64] = "TOWLINE_";
        for (const char *letter = at->name; *letter; letter++)
            text_append(variable, sizeof variable, "%c", toupper(*letter));
        setenv(variable, at->value, true);
        text_append(applied, size, "%s%s=%s", *applied ? " " : "", variable, at->value);
    }
    options_drop(&options);
}
