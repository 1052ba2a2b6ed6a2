/* nixlbench's flags, and what they come to. */
#pragma once

#include "storage_rig.h"
#include "sweep/plan.h"

#define MOST_FLAGS 64 /* in one set */
#define MAX_FILES 1024

enum { PLAN_FLAGS, PROCESS_FLAGS, REFUSED_FLAGS, SWEEP_FLAG_SETS };

struct sweep_flags {
    struct flag_set sets[SWEEP_FLAG_SETS];
    char *values[SWEEP_FLAG_SETS][MOST_FLAGS];
};

struct sweep_options {
    struct plan plan;
    const char *group;
    const char *etcd_endpoints; /* NULL if this process starts the others */
    struct storage_target store;
    char endpoint[2048];
    const char *file_names; /* or NULL, for scratch files in the store's directory */
    uint64_t file_count;
};

void sweep_flags_prepare(struct sweep_flags *flags);

/* The name of one that was given, or NULL. */
const char *sweep_flags_any(const struct sweep_flags *flags);

/* The options point into the arguments and into themselves. */
tl_status sweep_options_create(struct sweep_options *options, const struct sweep_flags *flags);

/* From refusals.c. */
extern const struct flag refused_flags[];
extern const size_t refused_flag_count;
