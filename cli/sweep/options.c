/* nixlbench's flags, and the plan and the store that they come to. */
#include "platform/pages.h"
#include "platform/text.h"
#include "platform/util.h"
#include "sweep/sweep.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_GROUP 200 /* the group is part of an agent's name */
#define MOST_BATCH (1 << 24)
#define USUAL_TOTAL_SIZE ((uint64_t)8 << 30)
#define MOST_TOTAL_SIZE ((uint64_t)1 << 50)

enum backend { UCX, LIBFABRIC, POSIX, GDS, GDS_MT, OBJ, AZURE_BLOB }; /* as in BACKENDS */

static struct plan plan = {JOB_SWEEP};

static struct {
    char *group, *etcd_endpoints, *nics, *file_path, *file_names, *posix_api, *gds_threads;
    char *access_key, *secret_key, *session_token, *bucket, *region, *endpoint, *ca_bundle;
    char *operation, *account_url, *container, *connection_string;
    uint64_t file_count, is_direct, has_tls, is_virtual, skips_checksums;
} given;

struct flag plan_flags[] = {
    {"backend", FLAG_CHOICE, &plan.backend, "UCX", BACKENDS},
    {"op_type", FLAG_CHOICE, &plan.operation, "WRITE", OPERATIONS, .text = &given.operation},
    {"initiator_seg_type", FLAG_CHOICE, &plan.memory[INITIATOR], "DRAM", MEMORIES},
    {"target_seg_type", FLAG_CHOICE, &plan.memory[TARGET], "DRAM",
     CHOICES("DRAM", "VRAM", "FILE", "OBJ")},
    {"scheme", FLAG_CHOICE, &plan.scheme, "pairwise", SCHEMES},
    {"mode", FLAG_CHOICE, &plan.mode, "SG", CHOICES("SG", "MG")},
    {"num_initiator_dev", FLAG_COUNT, &plan.devices[INITIATOR], "1", .least = 1, MAX_DEVICES},
    {"num_target_dev", FLAG_COUNT, &plan.devices[TARGET], "1", .least = 1, MAX_DEVICES},
    {"start_block_size", FLAG_BYTES, &plan.first_step.block_size, "4k"},
    {"max_block_size", FLAG_BYTES, &plan.step_limit.block_size, "64m"},
    {"start_batch_size", FLAG_COUNT, &plan.first_step.batch_size, "1", .least = 1, MOST_BATCH},
    {"max_batch_size", FLAG_COUNT, &plan.step_limit.batch_size, "1", .least = 1, MOST_BATCH},
    {"num_iter", FLAG_COUNT, &plan.iterations, "1000", .least = 1, INT32_MAX},
    {"warmup_iter", FLAG_COUNT, &plan.warmup_iterations, "100", .least = 0, INT32_MAX},
    {"large_blk_iter_ftr", FLAG_COUNT, &plan.large_block_factor, "16", .least = 1, INT32_MAX},
    {"num_threads", FLAG_COUNT, &plan.threads, "1", .least = 1, MAX_THREADS},
    {"pipeline_depth", FLAG_COUNT, &plan.pipeline_depth, "1", .least = 1, 512},
    {"total_buffer_size", FLAG_BYTES, &plan.total_size},
    {"check_consistency", FLAG_SWITCH, &plan.checks},
    {"recreate_xfer", FLAG_SWITCH, &plan.recreates},
    {"prepared_xfer", FLAG_SWITCH, &plan.prepares},
    {"progress_threads", FLAG_COUNT, &plan.streams, .most = 8},
    {0},
};

struct flag process_flags[] = {
    {"benchmark_group", .text = &given.group},
    {"etcd_endpoints", .text = &given.etcd_endpoints},
    {"device_list", .text = &given.nics},
    {"enable_pt", FLAG_SWITCH}, /* an agent always has a progress thread */
    {"filepath", .text = &given.file_path},
    {"filenames", .text = &given.file_names},
    {"num_files", FLAG_COUNT, &given.file_count, .least = 1, MAX_FILES},
    {"storage_enable_direct", FLAG_SWITCH, &given.is_direct},
    {"posix_api_type", FLAG_CHOICE, .choices = CHOICES("AIO", "URING", "POSIXAIO"),
     .text = &given.posix_api},
    {"gds_mt_num_threads", FLAG_COUNT, .least = 1, 256, .text = &given.gds_threads},
    {"obj_access_key", .text = &given.access_key},
    {"obj_secret_key", .text = &given.secret_key},
    {"obj_session_token", .text = &given.session_token},
    {"obj_bucket_name", .text = &given.bucket},
    {"obj_scheme", FLAG_CHOICE, &given.has_tls, "http", CHOICES("http", "https")},
    {"obj_region", .text = &given.region},
    {"obj_use_virtual_addressing", FLAG_SWITCH, &given.is_virtual},
    {"obj_endpoint_override", .text = &given.endpoint},
    {"obj_req_checksum", FLAG_CHOICE, &given.skips_checksums, "supported",
     CHOICES("supported", "required")},
    {"obj_ca_bundle", .text = &given.ca_bundle},
    {"azure_blob_account_url", .text = &given.account_url},
    {"azure_blob_container_name", .text = &given.container},
    {"azure_blob_connection_string", .text = &given.connection_string},
    {0},
};

/* An empty text, as an unset variable leaves in a script, counts as missing. */
static const char *text_or(const char *text, const char *otherwise)
{
    return text && *text ? text : otherwise;
}

static void add_option(struct store_spec *store, const char *name, const char *value)
{
    if (text_or(value, NULL))
        store->options[store->option_count++] = (tl_option){name, value};
}

static tl_status choose_files(struct store_spec *store)
{
    uint64_t backend = plan.backend;
    *store = (struct store_spec){"file",
                                 "file",
                                 .directory = text_or(given.file_path, "."),
                                 .file_count = MAX(given.file_count, 1),
                                 .is_direct = given.is_direct,
                                 .may_overwrite = given.operation};
    add_option(store, "gpudirect", backend == POSIX ? NULL : "on");
    add_option(store, "engine",
               backend == POSIX && given.posix_api && strcasestr(given.posix_api, "URING") ? "uring"
                                                                                           : NULL);
    add_option(store, "threads", backend == GDS_MT ? given.gds_threads : NULL);
    if (!(store->file_names = text_or(given.file_names, NULL)))
        return TL_OK;
    uint64_t count = 1;
    for (const char *letter = store->file_names; *letter; letter++)
        count += *letter == ',';
    if (count > MAX_FILES || (given.file_count && count != store->file_count))
        return FAIL(TL_ERR_INVALID, "--filenames must name --num_files files, %d at most",
                    MAX_FILES);
    store->file_count = count;
    return TL_OK;
}

static tl_status choose_s3(struct store_spec *store)
{
    const char *bucket = text_or(given.bucket, getenv("AWS_DEFAULT_BUCKET"));
    const char *endpoint = text_or(given.endpoint, getenv("AWS_ENDPOINT_OVERRIDE"));
    bool has_region = getenv("AWS_REGION") || getenv("AWS_DEFAULT_REGION");
    *store = (struct store_spec){"s3", "s3"};
    add_option(store, "bucket", bucket);
    add_option(store, "endpoint", endpoint);
    add_option(store, "scheme", text_or(endpoint, NULL) && !given.has_tls ? "http" : NULL);
    add_option(store, "checksum", given.skips_checksums ? "off" : NULL);
    add_option(store, "region", text_or(given.region, has_region ? NULL : "eu-central-1"));
    add_option(store, "addressing", given.is_virtual ? "virtual" : "path");
    add_option(store, "access_key", given.access_key);
    add_option(store, "secret_key", given.secret_key);
    add_option(store, "session_token", given.session_token);
    add_option(store, "ca_bundle", given.ca_bundle);
    return text_or(bucket, NULL) ? TL_OK
                                 : FAIL(TL_ERR_INVALID, "--backend OBJ needs --obj_bucket_name");
}

static tl_status choose_azure(struct store_spec *store)
{
    *store = (struct store_spec){"azure", "azure"};
    add_option(store, "account_url", given.account_url);
    add_option(store, "container", given.container);
    add_option(store, "connection_string", given.connection_string);
    return text_or(given.container, NULL)
               ? TL_OK
               : FAIL(TL_ERR_INVALID, "--backend AZURE_BLOB needs --azure_blob_container_name");
}

const char *sweep_group(void)
{
    return text_or(given.group, "default");
}

const char *sweep_etcd_endpoints(void)
{
    return text_or(given.etcd_endpoints, NULL);
}

static tl_status check_group(const char *group)
{
    json_t *as_text = json_string(group);
    bool is_utf8 = as_text;
    json_decref(as_text);
    if (is_utf8 && strlen(group) <= MAX_GROUP && text_is_name(group, strlen(group)))
        return TL_OK;
    return FAIL(TL_ERR_INVALID,
                "--benchmark_group is at most %d bytes of UTF-8, with no control characters",
                MAX_GROUP);
}

static tl_status check_targets(void)
{
    uint64_t initiators = plan.devices[INITIATOR], targets = plan.devices[TARGET];
    const char *need = NULL;
    if (plan.memory[TARGET] > VRAM)
        return FAIL(TL_ERR_INVALID, "--target_seg_type FILE or OBJ needs a --backend for storage");
    if (plan.scheme == PAIRWISE && initiators != targets)
        need = "pairwise needs --num_initiator_dev and --num_target_dev to be equal";
    if (plan.scheme == MANY_TO_ONE && targets > 1)
        need = "manytoone needs --num_target_dev 1";
    if (plan.scheme == ONE_TO_MANY && initiators > 1)
        need = "onetomany needs --num_initiator_dev 1";
    if (!need && initiators % targets && targets % initiators)
        need = "tp needs one of --num_initiator_dev and --num_target_dev to divide the other";
    return need ? FAIL(TL_ERR_INVALID, "--scheme %s", need) : TL_OK;
}

static tl_status check_range(const char *name, uint64_t start, uint64_t most)
{
    if (start <= most)
        return TL_OK;
    return FAIL(TL_ERR_INVALID, "--start_%s is %" PRIu64 ", which is above --max_%s, %" PRIu64,
                name, start, name, most);
}

static tl_status size_pools(void)
{
    struct step largest = plan_largest_step(&plan);
    uint64_t requests = plan_requests(&plan);
    if (largest.block_size > MOST_TOTAL_SIZE / requests / largest.batch_size)
        return FAIL(TL_ERR_LIMIT, "--max_block_size times --max_batch_size is beyond any memory");
    uint64_t batch = largest.block_size * largest.batch_size;
    /* 64 KiB is whole pages on any host, so all ranks come to the same size. */
    if (!plan.total_size)
        plan.total_size = MIN(requests * roundup(batch, 64 * KIB), USUAL_TOTAL_SIZE);
    if (plan.total_size < requests * batch)
        return FAIL(TL_ERR_INVALID,
                    "--total_buffer_size must be at least %" PRIu64 ", to hold %" PRIu64 " of the "
                    "largest batch; or lower --max_block_size or --max_batch_size",
                    requests * batch, requests);
    /* Pools are filled at once, so the kernel would kill some process if they did not fit. */
    unsigned roles =
        (plan.memory[INITIATOR] == DRAM) + (plan.memory[TARGET] == DRAM && !plan.uses_store);
    if (plan.is_local && plan.total_size * roles > physical_memory())
        return FAIL(TL_ERR_NO_MEMORY,
                    "the buffers need %" PRIu64 " bytes, and this host has %" PRIu64
                    "; lower --total_buffer_size",
                    plan.total_size * roles, physical_memory());
    return TL_OK;
}

static tl_status choose_store(struct store_spec *store)
{
    plan.devices[TARGET] = 1;
    if (plan.backend == OBJ)
        return choose_s3(store);
    return plan.backend == AZURE_BLOB ? choose_azure(store) : choose_files(store);
}

tl_status sweep_configure(struct runner *runner)
{
    plan.uses_store = plan.backend >= POSIX;
    plan.is_local = plan.uses_store || (!runner->peer_command && !sweep_etcd_endpoints());
    if (runner->peer_command && (sweep_etcd_endpoints() || plan.uses_store))
        return FAIL(TL_ERR_INVALID, "--peer does not go with --etcd_endpoints or with storage");
    if (strlen(text_or(given.nics, "")) >= sizeof plan.nics)
        return FAIL(TL_ERR_LIMIT, "--device_list is too long");
    text_append(plan.nics, sizeof plan.nics, "%s", text_or(given.nics, ""));
    tl_status status = plan.uses_store ? choose_store(&runner->node.store.spec) : check_targets();
    struct step first = plan.first_step, limit = plan.step_limit;
    status = status ?: check_range("block_size", first.block_size, limit.block_size)
                 ?: check_range("batch_size", first.batch_size, limit.batch_size)
                 ?: size_pools();
    runner->plan = plan;
    return status ?: check_group(sweep_group());
}
