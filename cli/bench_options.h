/* The command line of `towline bench`. */
#pragma once

#include "partner.h"

#define MAX_SHAPES 64

struct bench_options {
    bool wants_help, as_json;
    bool uses_path[PATH_COUNT];
    struct shape shapes[MAX_SHAPES];
    size_t shape_count;
    uint64_t pool_size;
    int64_t time_per_case;
    const char *peer_command;
};

tl_status bench_options_parse(struct bench_options *options, int argc, char **argv);
void bench_print_help(void);
