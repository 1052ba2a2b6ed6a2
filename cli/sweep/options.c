#include "sweep/options.h"

#include "platform/text.h"
#include "platform/util.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define MAX_GROUP 200 /* it is part of an agent's name */

enum {
    GROUP,
    ETCD_ENDPOINTS,
    DEVICE_LIST,
    PROGRESS_THREAD,
    FILE_PATH,
    FILE_NAMES,
    FILE_COUNT,
    DIRECT,
    POSIX_API,
    GDS_THREADS,
    ACCESS_KEY,
    SECRET_KEY,
    SESSION_TOKEN,
    BUCKET,
    OBJ_SCHEME,
    REGION,
    VIRTUAL_ADDRESSING,
    ENDPOINT,
    CHECKSUM,
    CA_BUNDLE,
    ACCOUNT_URL,
    CONTAINER,
    CONNECTION_STRING,
    PROCESS_FLAG_COUNT
};

/* Those that may differ between processes. */
static const struct flag process_flags[PROCESS_FLAG_COUNT] = {
    [GROUP] = {"benchmark_group"},
    [ETCD_ENDPOINTS] = {"etcd_endpoints"},
    [DEVICE_LIST] = {"device_list"},
    [PROGRESS_THREAD] = {"enable_pt", FLAG_SWITCH}, /* an agent always has one */
    [FILE_PATH] = {"filepath"},
    [FILE_NAMES] = {"filenames"},
    [FILE_COUNT] = {"num_files", FLAG_COUNT, "1", .least = 1, MAX_FILES},
    [DIRECT] = {"storage_enable_direct", FLAG_SWITCH},
    [POSIX_API] = {"posix_api_type", FLAG_CHOICE, .choices = "URING"},
    [GDS_THREADS] = {"gds_mt_num_threads", FLAG_COUNT, .least = 1, 256},
    [ACCESS_KEY] = {"obj_access_key"},
    [SECRET_KEY] = {"obj_secret_key"},
    [SESSION_TOKEN] = {"obj_session_token"},
    [BUCKET] = {"obj_bucket_name"},
    [OBJ_SCHEME] = {"obj_scheme", FLAG_CHOICE, "http", "http, https"},
    [REGION] = {"obj_region"},
    [VIRTUAL_ADDRESSING] = {"obj_use_virtual_addressing", FLAG_SWITCH},
    [ENDPOINT] = {"obj_endpoint_override"},
    [CHECKSUM] = {"obj_req_checksum", FLAG_CHOICE, .choices = "supported, required"},
    [CA_BUNDLE] = {"obj_ca_bundle"},
    [ACCOUNT_URL] = {"azure_blob_account_url"},
    [CONTAINER] = {"azure_blob_container_name"},
    [CONNECTION_STRING] = {"azure_blob_connection_string"},
};

void sweep_flags_prepare(struct sweep_flags *flags)
{
    *flags = (struct sweep_flags){{
        {plan_flags, SETTING_COUNT, flags->values[PLAN_FLAGS]},
        {process_flags, PROCESS_FLAG_COUNT, flags->values[PROCESS_FLAGS]},
        {refused_flags, refused_flag_count, flags->values[REFUSED_FLAGS]},
    }};
}

const char *sweep_flags_any(const struct sweep_flags *flags)
{
    const char *name = NULL;
    for (size_t i = 0; i < SWEEP_FLAG_SETS && !name; i++)
        name = flags->sets[i].first;
    return name;
}

/* An empty text, as an unset variable leaves in a script, counts as missing. */
static const char *text_or(const char *text, const char *otherwise)
{
    return text && *text ? text : otherwise;
}

static void add_option(struct storage_target *store, const char *name, const char *value)
{
    if (text_or(value, NULL))
        store->options[store->option_count++] = (tl_option){name, value};
}

static tl_status choose_files(struct sweep_options *options, char *const *values)
{
    struct storage_target *store = &options->store;
    uint64_t backend = options->plan.of[BACKEND];
    *store = (struct storage_target){"file", "file", .directory = text_or(values[FILE_PATH], "."),
                                     .is_direct = values[DIRECT]};
    add_option(store, "gpudirect", backend == POSIX ? NULL : "on");
    add_option(store, "engine", backend == POSIX && values[POSIX_API] ? "uring" : NULL);
    add_option(store, "threads", backend == GDS_MT ? values[GDS_THREADS] : NULL);
    if (!(options->file_names = text_or(values[FILE_NAMES], NULL)))
        return TL_OK;
    uint64_t count = 1;
    for (const char *letter = options->file_names; *letter; letter++)
        count += *letter == ',';
    if (count > MAX_FILES || (values[FILE_COUNT] && count != options->file_count))
        return FAIL(TL_ERR_INVALID, "--filenames must name --num_files files, %d at most",
                    MAX_FILES);
    options->file_count = count;
    return TL_OK;
}

static tl_status choose_s3(struct sweep_options *options, char *const *values, bool has_tls)
{
    struct storage_target *store = &options->store;
    const char *bucket = text_or(values[BUCKET], getenv("AWS_DEFAULT_BUCKET"));
    const char *endpoint = text_or(values[ENDPOINT], text_or(getenv("AWS_ENDPOINT_OVERRIDE"), ""));
    bool has_region = getenv("AWS_REGION") || getenv("AWS_DEFAULT_REGION");
    endpoint += strspn(endpoint, " ");
    if (*endpoint && !strstr(endpoint, "://"))
        text_append(options->endpoint, sizeof options->endpoint, has_tls ? "https://" : "http://");
    text_append(options->endpoint, sizeof options->endpoint, "%s", endpoint);
    *store = (struct storage_target){"s3", "s3"};
    add_option(store, "bucket", bucket);
    add_option(store, "endpoint", options->endpoint);
    add_option(store, "region", text_or(values[REGION], has_region ? NULL : "eu-central-1"));
    add_option(store, "addressing", values[VIRTUAL_ADDRESSING] ? "virtual" : "path");
    add_option(store, "access_key", values[ACCESS_KEY]);
    add_option(store, "secret_key", values[SECRET_KEY]);
    add_option(store, "session_token", values[SESSION_TOKEN]);
    add_option(store, "ca_bundle", values[CA_BUNDLE]);
    return text_or(bucket, NULL) ? TL_OK
                                 : FAIL(TL_ERR_INVALID, "--backend OBJ needs --obj_bucket_name");
}

static tl_status choose_azure(struct storage_target *store, char *const *values)
{
    *store = (struct storage_target){"azure", "azure"};
    add_option(store, "account_url", values[ACCOUNT_URL]);
    add_option(store, "container", values[CONTAINER]);
    add_option(store, "connection_string", values[CONNECTION_STRING]);
    return text_or(values[CONTAINER], NULL)
               ? TL_OK
               : FAIL(TL_ERR_INVALID, "--backend AZURE_BLOB needs --azure_blob_container_name");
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

tl_status sweep_options_create(struct sweep_options *options, const struct sweep_flags *flags)
{
    char *const *values = flags->values[PROCESS_FLAGS];
    *options = (struct sweep_options){.group = text_or(values[GROUP], "default"),
                                      .etcd_endpoints = text_or(values[ETCD_ENDPOINTS], NULL)};
    struct plan *plan = &options->plan;
    uint64_t numbers[PROCESS_FLAG_COUNT];
    tl_status status = plan_create(plan, flags->values[PLAN_FLAGS]);
    for (size_t i = 0; i < PROCESS_FLAG_COUNT && !status; i++)
        status = flag_to_number(&process_flags[i], values[i], &numbers[i]);
    if (status || (status = check_group(options->group)))
        return status;
    if (strlen(text_or(values[DEVICE_LIST], "")) >= sizeof plan->devices)
        return FAIL(TL_ERR_LIMIT, "--device_list is too long");
    text_append(plan->devices, sizeof plan->devices, "%s", text_or(values[DEVICE_LIST], ""));
    options->file_count = numbers[FILE_COUNT];
    if (plan->of[BACKEND] == OBJ)
        return choose_s3(options, values, numbers[OBJ_SCHEME]);
    if (plan->of[BACKEND] == AZURE_BLOB)
        return choose_azure(&options->store, values);
    return plan_uses_store(plan) ? choose_files(options, values) : TL_OK;
}
