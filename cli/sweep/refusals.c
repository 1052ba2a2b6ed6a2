/* The flags of nixlbench that Towline cannot honour. Generated commands spell out defaults, so each
 * is still taken with the value that nixlbench has without it. */
#include "sweep/sweep.h"

static const char through_etcd[] = "processes meet through --etcd_endpoints, or are started here";
static const char plain_vram[] = "VRAM is ordinary device memory";
static const char in_order[] = "a batch's blocks are in order; for scattered ones, see --sizes";
static const char own_queues[] = "the file store sizes its own queues and batches";
static const char one_client[] = "Towline has one client for S3";
static const char from_host[] = "this benchmark posts from the host";
static const char no_backend[] = "Towline does not have its backend";

struct flag refused_flags[] = {
    {"config_file", .refusal = "give the file's settings as flags"},
    {"worker_type", .usual = "nixl", .refusal = "Towline does not run NVSHMEM"},
    {"runtime_type", .usual = "ETCD", .refusal = through_etcd},
    {"asio_address", .usual = "127.0.0.1", .refusal = through_etcd},
    {"asio_port", .usual = "12345", .refusal = through_etcd},
    {"reregister_mem", FLAG_SWITCH, .refusal = "buffers are registered once"},
    {"use_hugepages", FLAG_SWITCH, .refusal = "buffers have pages of the smallest size"},
    {"enable_vmm", FLAG_SWITCH, .refusal = plain_vram},
    {"vmm_gdr_capable", FLAG_SWITCH}, /* it means nothing without --enable_vmm */
    {"use_localized", .usual = "-1", .refusal = plain_vram},
    {"randomize_location_mode", .usual = "none", .refusal = in_order},
    {"randomize_location_mode_seed", .usual = "0", .refusal = in_order},
    {"gds_batch_pool_size", .usual = "32", .refusal = own_queues},
    {"gds_batch_limit", .usual = "128", .refusal = own_queues},
    {"gds_mt_vector_io", .usual = "auto", .refusal = own_queues},
    {"gds_mt_vector_max_entries", .usual = "32", .refusal = own_queues},
    {"posix_ios_pool_size", .usual = "65536", .refusal = own_queues},
    {"posix_kernel_queue_size", .usual = "256", .refusal = own_queues},
    {"obj_crt_min_limit", .usual = "0", .refusal = one_client},
    {"obj_accelerated_enable", FLAG_SWITCH, .refusal = one_client},
    {"obj_accelerated_type", .refusal = one_client},
    {"use_device_api", FLAG_SWITCH, .refusal = from_host},
    {"device_channel_num", .usual = "1", .refusal = from_host},
    {"device_mode", .usual = "direct", .refusal = from_host},
    {"device_proxy_threads", .usual = "0", .refusal = from_host},
    {"gpunetio_device_list", .usual = "0", .refusal = no_backend},
    {"gpunetio_oob_list", .refusal = no_backend},
    {"hf3fs_iopool_size", .usual = "64", .refusal = no_backend},
    {"gusli_client_name", .usual = "NIXLBench", .refusal = no_backend},
    {"gusli_max_simultaneous_requests", .usual = "32", .refusal = no_backend},
    {"gusli_config_file", .refusal = no_backend},
    {"gusli_device_byte_offsets", .refusal = no_backend},
    {"gusli_device_security", .refusal = no_backend},
    {0},
};
