#include "bench_options.h"

#include "platform/pages.h"
#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"
#include "spinners.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DEFAULT_SIZES "512,4k,32k,256k,256m"
#define STORAGE_SIZES "4k,32k,256k,4m"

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

/* Those whose transport an agent with the environment's settings would use. */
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

/* Sizes are separated by commas alone, so that "64 KiB" is one. */
static tl_status add_sizes(struct bench_options *options, const char *list, bool skips_large)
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
        if (skips_large && size > options->pool_size / 4)
            continue;
        if (options->shape_count == MAX_SHAPES)
            return FAIL(TL_ERR_LIMIT, "--sizes: at most %d", MAX_SHAPES);
        if (shape_of_size(&options->shapes[options->shape_count++], size, options->pool_size))
            return FAIL(TL_ERR_INVALID, "--sizes: %s", tl_last_error());
    }
    return TL_OK;
}

static tl_status add_presets(struct bench_options *options, const char *list)
{
    char item[64];
    while (text_next_item(&list, item, sizeof item)) {
        if (options->shape_count == MAX_SHAPES)
            return FAIL(TL_ERR_LIMIT, "--preset: at most %d", MAX_SHAPES);
        if (shape_of_preset(&options->shapes[options->shape_count++], item, options->pool_size))
            return FAIL(TL_ERR_INVALID, "--preset: %s", tl_last_error());
    }
    return TL_OK;
}

/* Cuts up the argument, and points into it. */
static tl_status add_object_store(struct bench_options *options, char *spec)
{
    struct storage_target *target = &options->targets[options->target_count++];
    target->name = target->kind = strsep(&spec, ",");
    for (char *value; (value = strsep(&spec, ","));) {
        const char *name = strsep(&value, "=");
        if (!value || target->option_count == MAX_STORE_OPTIONS)
            return FAIL(TL_ERR_INVALID, "--store: write it as s3,bucket=NAME,OPTION=VALUE");
        target->options[target->option_count++] = (tl_option){name + strspn(name, " "), value};
    }
    return TL_OK;
}

static void add_files(struct bench_options *options, const char *folder)
{
    for (int direct = 0; direct < 2; direct++)
        options->targets[options->target_count++] = (struct storage_target){
            direct ? "file-direct" : "file", "file", .directory = folder, .is_direct = direct};
}

/* Those before PEER do not go with nixlbench's. */
enum {
    SIZES,
    PRESET,
    PATHS,
    POOL,
    TIME,
    FOLDER,
    STORE,
    SCALING,
    PEER,
    BUSY,
    WAIT,
    JSON,
    CSV,
    HELP,
    H,
    OWN_FLAGS
};

static const struct flag own_flags[OWN_FLAGS] = {
    {"sizes"},
    {"preset"},
    {"paths"},
    {"pool"},
    {"time"},
    {"dir"},
    {"store"},
    {"scaling", FLAG_CHOICE, .choices = "off, on, only"},
    {"peer"},
    {"busy", FLAG_COUNT, "0", .most = MOST_SPINNERS_PER_CORE},
    {"wait"},
    {"json", FLAG_SWITCH},
    {"csv", FLAG_SWITCH},
    {"help", FLAG_SWITCH},
    {"h", FLAG_SWITCH}};

static tl_status choose_sweep(struct bench_options *options, char *const *values,
                              const struct sweep_flags *flags)
{
    for (size_t i = 0; i < PEER; i++) {
        if (values[i])
            return FAIL(TL_ERR_INVALID, "--%s does not go with nixlbench's flags, such as --%s",
                        own_flags[i].name, sweep_flags_any(flags));
    }
    struct sweep_options *sweep = &options->sweep;
    tl_status status = sweep_options_create(sweep, flags);
    if (status)
        return status;
    bool uses_store = plan_uses_store(&sweep->plan);
    if (values[PEER] && (sweep->etcd_endpoints || uses_store))
        return FAIL(TL_ERR_INVALID, "--peer does not go with --etcd_endpoints or with storage");
    sweep->plan.is_local = uses_store || (!values[PEER] && !sweep->etcd_endpoints);
    if (values[WAIT] && text_to_duration(values[WAIT], &options->meeting_timeout))
        return FAIL(TL_ERR_INVALID, "--wait: %s", tl_last_error());
    return plan_check_memory(&sweep->plan);
}

static tl_status choose_scaling(struct bench_options *options, const char *choice)
{
    enum { OFF, ON, ONLY };
    cpu_set_t cores;
    uint64_t when = system_cores(&cores) > 2 && !options->peer_command && !options->target_count &&
                            options->format != FORMAT_CSV
                        ? ON
                        : OFF;
    tl_status status = choice ? flag_to_number(&own_flags[SCALING], choice, &when) : TL_OK;
    if (status)
        return status;
    if (when != OFF && options->target_count)
        return FAIL(TL_ERR_INVALID, "--scaling does not go with --dir or --store");
    if (when == ON && options->format == FORMAT_CSV)
        return FAIL(TL_ERR_INVALID, "CSV holds one table; use --scaling only, or --json");
    options->measures_cases = when != ONLY;
    options->measures_scaling = when != OFF;
    return TL_OK;
}

static tl_status choose_cases(struct bench_options *options, char *const *values)
{
    tl_status status = TL_OK;
    if (values[WAIT])
        return FAIL(TL_ERR_INVALID, "--wait goes with --etcd_endpoints");
    if (values[POOL] && text_to_bytes(values[POOL], &options->pool_size))
        return FAIL(TL_ERR_INVALID, "--pool: %s", tl_last_error());
    if (options->pool_size < MIB)
        return FAIL(TL_ERR_INVALID, "--pool: the least is 1MiB");
    if (values[TIME] && text_to_duration(values[TIME], &options->time_per_case))
        return FAIL(TL_ERR_INVALID, "--time: %s", tl_last_error());
    if (values[FOLDER])
        add_files(options, values[FOLDER]);
    if (values[STORE])
        status = add_object_store(options, values[STORE]);
    if (options->target_count && (values[PATHS] || values[PEER]))
        return FAIL(TL_ERR_INVALID, "--dir and --store do not go with --paths or --peer");
    const char *usual = options->target_count ? STORAGE_SIZES : DEFAULT_SIZES;
    if (!status && (values[SIZES] || !values[PRESET]))
        status = add_sizes(options, values[SIZES] ? values[SIZES] : usual, !values[SIZES]);
    if (!status && values[PRESET])
        status = add_presets(options, values[PRESET]);
    if (!status)
        status = choose_scaling(options, values[SCALING]);
    if (status)
        return status;
    if (values[PATHS] || values[PEER])
        return choose_paths(options, values[PATHS] ? values[PATHS] : "tcp");
    return choose_default_paths(options);
}

tl_status bench_options_parse(struct bench_options *options, int argc, char **argv)
{
    char *values[OWN_FLAGS] = {0};
    struct flag_set own = {own_flags, OWN_FLAGS, values}, *sets[1 + SWEEP_FLAG_SETS] = {&own};
    struct sweep_flags theirs;
    sweep_flags_prepare(&theirs);
    for (size_t i = 0; i < SWEEP_FLAG_SETS; i++)
        sets[1 + i] = &theirs.sets[i];
    tl_status status = flags_read(sets, COUNT_OF(sets), argc, argv);
    *options = (struct bench_options){.wants_help = values[HELP] || values[H],
                                      .format = values[JSON]  ? FORMAT_JSON
                                                : values[CSV] ? FORMAT_CSV
                                                              : FORMAT_TABLE,
                                      .pool_size = default_pool_size(),
                                      .time_per_case = 1500 * MILLISECOND,
                                      .peer_command = values[PEER],
                                      .is_sweep = sweep_flags_any(&theirs),
                                      .meeting_timeout = 120 * SECOND};
    if (status || options->wants_help)
        return status;
    if (values[JSON] && values[CSV])
        return FAIL(TL_ERR_INVALID, "choose one of --json and --csv");
    uint64_t spinners;
    if ((status = flag_to_number(&own_flags[BUSY], values[BUSY], &spinners)))
        return status;
    options->spinners_per_core = (unsigned)spinners;
    return options->is_sweep ? choose_sweep(options, values, &theirs)
                             : choose_cases(options, values);
}
