/* The command line of `towline bench`, apart from nixlbench's flags. */
#include "bench.h"
#include "platform/pages.h"
#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"
#include "sweep/sweep.h"

#include <stdio.h>
#include <strings.h>

#define DEFAULT_SIZES "512,4k,32k,256k,256m"
#define STORAGE_SIZES "4k,32k,256k,4m"

enum { SCALING_OFF, SCALING_ON, SCALING_ONLY, SCALING_UNSAID };

static struct {
    char *sizes, *presets, *paths, *directory, *store, *peer, *wait_text;
    uint64_t pool_size, time, scaling, spinners, wait, json, csv, help;
} given = {.scaling = SCALING_UNSAID};

/* These do not go with nixlbench's flags. */
static struct flag case_flags[] = {
    {"sizes", .text = &given.sizes},
    {"preset", .text = &given.presets},
    {"paths", .text = &given.paths},
    {"pool", FLAG_BYTES, &given.pool_size},
    {"time", FLAG_DURATION, &given.time, "1.5s"},
    {"dir", .text = &given.directory},
    {"store", .text = &given.store},
    {"scaling", FLAG_CHOICE, &given.scaling, .choices = CHOICES("off", "on", "only")},
    {0},
};

static struct flag common_flags[] = {
    {"peer", .text = &given.peer},
    {"busy", FLAG_COUNT, &given.spinners, .most = MOST_SPINNERS_PER_CORE},
    {"wait", FLAG_DURATION, &given.wait, "2m", .text = &given.wait_text},
    {"json", FLAG_SWITCH, &given.json},
    {"csv", FLAG_SWITCH, &given.csv},
    {"help", FLAG_SWITCH, &given.help},
    {"h", FLAG_SWITCH, &given.help},
    {0},
};

void bench_print_help(void)
{
    puts(
        "Usage: towline bench [OPTIONS]\n"
        "\n"
        "Starts a second process, moves random blocks each way and verifies every byte. Each row\n"
        "stands beside a ceiling from the same rounds: memcpy of the same blocks in one process,\n"
        "or a plain TCP socket that streams as many bytes in one piece.\n"
        "\n"
        "  --sizes LIST     Block sizes (default " DEFAULT_SIZES ")\n"
        "  --preset LIST    A model's cache instead, for a prompt of 2048 tokens; see below\n"
        "  --paths LIST     shm, shm-alloc (memory from Towline's allocator), tcp, ucx,\n"
        "                   libfabric; default all that are available\n"
        "  --pool SIZE      Each pool (default 1GiB, or less where memory is short)\n"
        "  --time DURATION  For each block size on each path (default 1.5s)\n"
        "  --peer COMMAND   Run the second process elsewhere: --peer 'ssh node2 towline'\n"
        "  --scaling WHEN   Speed by peers and by streams: on, off or only. By default it is on\n"
        "                   with more than two cores, except with --peer or --csv\n"
        "  --busy COUNT     Keep that many processes spinning on each of this host's cores;\n"
        "                   goes with any other option\n"
        "  --dir FOLDER     Files in that folder instead, buffered and direct, beside pread and "
        "pwrite\n"
        "  --store SPEC     An object store instead: s3,bucket=NAME,OPTION=VALUE,... or azure,...\n"
        "                   It leaves up to 256 objects under towline-bench/.\n"
        "  --json, --csv    Print one JSON document, or CSV\n"
        "\n"
        "Presets:");
    for (const struct preset *preset = presets; preset->name; preset++)
        printf("  %-16s %s\n", preset->name, preset->description);
    puts("\n"
         "With any of nixlbench's flags, it sweeps block and batch sizes as nixlbench does:\n"
         "  --backend UCX|LIBFABRIC|POSIX|GDS|GDS_MT|OBJ|AZURE_BLOB  --op_type READ|WRITE\n"
         "  --{initiator,target}_seg_type DRAM|VRAM  --num_{initiator,target}_dev  --mode SG|MG\n"
         "  --scheme pairwise|manytoone|onetomany|tp  --{start,max}_{block,batch}_size\n"
         "  --total_buffer_size  --num_iter  --warmup_iter  --num_threads  --check_consistency\n"
         "  --device_list  --filepath  --num_files  --storage_enable_direct  --obj_*\n"
         "  --etcd_endpoints  --benchmark_group  Meet processes that were started apart\n"
         "  --wait DURATION  How long to wait for those (default 2m)\n"
         "docs/nixlbench.md has them all.");
}

/* The machine holds three pools, and should stay usable. */
static uint64_t default_pool_size(void)
{
    uint64_t memory = physical_memory();
    uint64_t size = GIB;
    while (size > memory / 6)
        size /= 2;
    return size;
}

static tl_status choose_paths(struct bench_options *options, const char *list)
{
    char item[64];
    bool any = false;
    while (text_next_item(&list, item, sizeof item)) {
        size_t index = 0;
        while (index < PATH_COUNT && strcasecmp(item, paths[index].name) != 0)
            index++;
        if (index == PATH_COUNT)
            return FAIL(TL_ERR_INVALID, "--paths: '%s' is not one of " PATH_NAMES, item);
        any = options->uses_path[index] = true;
    }
    return any ? TL_OK : FAIL(TL_ERR_INVALID, "--paths: choose from " PATH_NAMES);
}

/* Chooses the paths whose transport an agent with the environment's settings would use. */
static tl_status choose_default_paths(struct bench_options *options)
{
    tl_agent *agent;
    tl_status status = tl_agent_create("probe", NULL, 0, &agent);
    if (status)
        return status;
    tl_transport_info info;
    for (size_t i = 0; !tl_agent_transport(agent, i, &info, sizeof info); i++) {
        for (size_t path = 0; path < PATH_COUNT; path++)
            options->uses_path[path] |= info.listening && !strcmp(info.name, paths[path].transport);
    }
    tl_agent_release(agent);
    return TL_OK;
}

/* Sizes are separated by commas alone, so that "64 KiB" is one size. */
static tl_status add_sizes(struct plan *plan, const char *list, bool skips_large)
{
    for (size_t length; *list; list += length + (list[length] == ',')) {
        char item[64];
        length = strcspn(list, ",");
        snprintf(item, sizeof item, "%.*s", (int)MIN(length, sizeof item), list);
        uint64_t size;
        if (*item == '0' && length == 3)
            return FAIL(TL_ERR_INVALID, "--sizes: commas separate sizes, not thousands");
        if (text_to_bytes(item, &size))
            return FAIL(TL_ERR_INVALID, "--sizes: %s", tl_last_error());
        if (skips_large && size > plan->total_size / 4)
            continue;
        if (plan->shape_count == MAX_SHAPES)
            return FAIL(TL_ERR_LIMIT, "--sizes: at most %d", MAX_SHAPES);
        if (shape_of_size(&plan->shapes[plan->shape_count++], size, plan->total_size))
            return FAIL(TL_ERR_INVALID, "--sizes: %s", tl_last_error());
    }
    return TL_OK;
}

static tl_status add_presets(struct plan *plan, const char *list)
{
    char item[64];
    while (text_next_item(&list, item, sizeof item)) {
        if (plan->shape_count == MAX_SHAPES)
            return FAIL(TL_ERR_LIMIT, "--preset: at most %d", MAX_SHAPES);
        if (shape_of_preset(&plan->shapes[plan->shape_count++], item, plan->total_size))
            return FAIL(TL_ERR_INVALID, "--preset: %s", tl_last_error());
    }
    return TL_OK;
}

/* Cuts up the argument, and points into it. */
static tl_status choose_object_store(struct store_spec *store, char *text)
{
    store->name = store->kind = strsep(&text, ",");
    for (char *value; (value = strsep(&text, ","));) {
        const char *name = strsep(&value, "=");
        if (!value || store->option_count == MAX_STORE_OPTIONS)
            return FAIL(TL_ERR_INVALID, "--store: write it as s3,bucket=NAME,OPTION=VALUE");
        store->options[store->option_count++] = (tl_option){name + strspn(name, " "), value};
    }
    return strcasecmp(store->kind, "file") != 0
               ? TL_OK
               : FAIL(TL_ERR_INVALID, "--store is for objects; for files, give --dir");
}

static tl_status choose_stores(struct bench_options *options)
{
    if (given.paths || given.peer)
        return FAIL(TL_ERR_INVALID, "--dir and --store do not go with --paths or --peer");
    if (given.scaling == SCALING_ON || given.scaling == SCALING_ONLY)
        return FAIL(TL_ERR_INVALID, "--scaling does not go with --dir or --store");
    for (int direct = 0; direct < 2 && given.directory; direct++)
        options->stores[options->store_count++] =
            (struct store_spec){direct ? "file-direct" : "file", "file",
                                .directory = given.directory, .file_count = 1, .is_direct = direct};
    return given.store ? choose_object_store(&options->stores[options->store_count++], given.store)
                       : TL_OK;
}

static tl_status choose_tables(struct bench_options *options)
{
    cpu_set_t cores;
    if (given.scaling == SCALING_UNSAID)
        given.scaling = system_cores(&cores) > 2 && !given.peer && !given.csv;
    if (given.scaling == SCALING_ON && given.csv)
        return FAIL(TL_ERR_INVALID, "CSV holds one table; use --scaling only, or --json");
    options->measures_cases = given.scaling != SCALING_ONLY;
    options->measures_scaling = given.scaling != SCALING_OFF;
    if (given.paths || given.peer)
        return choose_paths(options, given.paths ?: "tcp");
    return choose_default_paths(options);
}

static tl_status choose_cases(struct bench_options *options, struct plan *plan)
{
    *plan = bench_plan(JOB_CASES, given.pool_size ?: default_pool_size());
    plan->time_per_case = given.time;
    plan->is_local = !given.peer;
    plan->uses_store = given.directory || given.store;
    if (given.wait_text)
        return FAIL(TL_ERR_INVALID, "--wait goes with --etcd_endpoints");
    if (plan->total_size < MIB)
        return FAIL(TL_ERR_INVALID, "--pool: the least is 1MiB");
    const char *usual = plan->uses_store ? STORAGE_SIZES : DEFAULT_SIZES;
    tl_status status = TL_OK;
    if (given.sizes || !given.presets)
        status = add_sizes(plan, given.sizes ?: usual, !given.sizes);
    if (!status && given.presets)
        status = add_presets(plan, given.presets);
    return status ? status : plan->uses_store ? choose_stores(options) : choose_tables(options);
}

tl_status bench_configure(struct bench_options *options, struct runner *runner, int argc,
                          char **argv)
{
    struct flag *tables[] = {case_flags,    common_flags,  plan_flags,
                             process_flags, refused_flags, NULL};
    tl_status status = flags_read(tables, argc, argv);
    *options = (struct bench_options){given.help, (int64_t)given.wait};
    if (status || given.help)
        return status;
    if (given.json && given.csv)
        return FAIL(TL_ERR_INVALID, "choose one of --json and --csv");
    runner->report.format = given.json ? FORMAT_JSON : given.csv ? FORMAT_CSV : FORMAT_TABLE;
    runner->report.spinners_per_core = (int)given.spinners;
    runner->peer_command = given.peer;
    const char *ours = flags_first_given((struct flag *[]){case_flags, NULL});
    const char *theirs =
        flags_first_given((struct flag *[]){plan_flags, process_flags, refused_flags, NULL});
    if (ours && theirs)
        return FAIL(TL_ERR_INVALID, "--%s does not go with nixlbench's flags, such as --%s", ours,
                    theirs);
    return theirs ? sweep_configure(runner) : choose_cases(options, &runner->plan);
}
