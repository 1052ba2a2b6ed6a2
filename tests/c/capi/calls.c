/* NIXL's C API, between real agents. tests/python/test_nixl_capi.py tries each null pointer. */
#include "standin/control.h"
#include "support/check.h"

#include <arpa/inet.h>
#include <nixl_capi.h>
#include <sys/socket.h>
#include <unistd.h>

#define assert_code(call, code) assert_int_equal(call, code)
#define assert_done(call) assert_code(call, NIXL_CAPI_SUCCESS)

/* NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange): wrong enums are input here. */

enum { BLOCK = 4096, BLOCKS = 8, POOL = BLOCK * BLOCKS };

/* An agent with the backend UCX and one registered pool. */
struct side {
    nixl_capi_agent_t agent;
    nixl_capi_backend_t backend;
    nixl_capi_reg_dlist_t registered;
    char *pool;
};

static nixl_capi_backend_t add_backend(nixl_capi_agent_t agent, const char *plugin)
{
    nixl_capi_mem_list_t mems;
    nixl_capi_params_t params;
    nixl_capi_backend_t backend;
    assert_done(nixl_capi_get_plugin_params(agent, plugin, &mems, &params));
    assert_done(nixl_capi_create_backend(agent, plugin, params, &backend));
    assert_done(nixl_capi_destroy_mem_list(mems));
    assert_done(nixl_capi_destroy_params(params));
    return backend;
}

static struct side start(const char *name, nixl_capi_agent_config_t config)
{
    struct side side = {.pool = allocate(POOL)};
    assert_done(nixl_capi_create_configured_agent(name, &config, &side.agent));
    side.backend = add_backend(side.agent, "UCX");
    assert_done(nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_DRAM, &side.registered));
    assert_done(
        nixl_capi_reg_dlist_add_desc(side.registered, (uintptr_t)side.pool, POOL, 0, NULL, 0));
    assert_done(nixl_capi_register_mem(side.agent, side.registered, NULL));
    return side;
}

static void stop(struct side *side)
{
    assert_done(nixl_capi_deregister_mem(side->agent, side->registered, NULL));
    assert_done(nixl_capi_destroy_reg_dlist(side->registered));
    assert_done(nixl_capi_destroy_backend(side->backend));
    assert_done(nixl_capi_destroy_agent(side->agent));
    free(side->pool);
}

static void load(struct side *side, void *metadata, size_t size, const char *expected_name)
{
    char *name;
    assert_done(nixl_capi_load_remote_md(side->agent, metadata, size, &name));
    assert_string_equal(name, expected_name);
    free(name);
    free(metadata);
}

static struct side initiator, target;

/* Only the initiator captures telemetry, and it knows the target. */
static int start_pair(void **state)
{
    initiator = start("initiator", (nixl_capi_agent_config_t){.enable_prog_thread = true,
                                                              .capture_telemetry = true});
    target = start("target", (nixl_capi_agent_config_t){.enable_prog_thread = true});
    fill_pattern(target.pool, POOL, 1);
    void *metadata;
    size_t size;
    assert_done(nixl_capi_get_local_md(target.agent, &metadata, &size));
    load(&initiator, metadata, size, "target");
    return 0;
}

static int stop_pair(void **state)
{
    stop(&initiator);
    stop(&target);
    return 0;
}

static nixl_capi_xfer_dlist_t blocks_of(const char *pool)
{
    nixl_capi_xfer_dlist_t list;
    assert_done(nixl_capi_create_xfer_dlist(NIXL_CAPI_MEM_DRAM, &list));
    for (size_t i = 0; i < BLOCKS; i++)
        assert_done(nixl_capi_xfer_dlist_add_desc(list, (uintptr_t)pool + i * BLOCK, BLOCK, 0));
    return list;
}

static nixl_capi_opt_args_t notifying(const void *message, size_t size)
{
    nixl_capi_opt_args_t args;
    assert_done(nixl_capi_create_opt_args(&args));
    assert_done(nixl_capi_opt_args_set_has_notif(args, true));
    assert_done(nixl_capi_opt_args_set_notif_msg(args, message, size));
    return args;
}

static void complete(nixl_capi_agent_t agent, nixl_capi_xfer_req_t request,
                     nixl_capi_opt_args_t args)
{
    assert_code(nixl_capi_post_xfer_req(agent, request, args), NIXL_CAPI_IN_PROG);
    assert_eventually(nixl_capi_get_xfer_status(agent, request) != NIXL_CAPI_IN_PROG);
    assert_done(nixl_capi_get_xfer_status(agent, request));
}

static void discard(nixl_capi_agent_t agent, nixl_capi_xfer_req_t request)
{
    assert_done(nixl_capi_release_xfer_req(agent, request));
    assert_done(nixl_capi_destroy_xfer_req(request));
}

/* How many notifications of the initiator's the map has, once the target has polled again. */
static size_t collect(nixl_capi_notif_map_t map)
{
    size_t senders, count = 0;
    assert_done(nixl_capi_get_notifs(target.agent, map, NULL));
    assert_done(nixl_capi_notif_map_size(map, &senders));
    if (senders)
        assert_done(nixl_capi_notif_map_get_notifs_size(map, "initiator", &count));
    return count;
}

static void assert_message(nixl_capi_notif_map_t map, size_t index, const char *expected,
                           size_t expected_size)
{
    const void *message;
    size_t size;
    assert_done(nixl_capi_notif_map_get_notif(map, "initiator", index, &message, &size));
    assert_int_equal(size, expected_size);
    assert_memory_equal(message, expected, size);
}

/* Destroys the parameters. */
static void assert_parameter(nixl_capi_params_t params, const char *name, const char *expected)
{
    nixl_capi_param_iter_t iter;
    assert_done(nixl_capi_params_create_iterator(params, &iter));
    int matches = 0;
    for (bool has_next = true; has_next;) {
        const char *key = "", *value = "";
        assert_done(nixl_capi_params_iterator_next(iter, &key, &value, &has_next));
        matches += strcmp(key, name) == 0 && strcmp(value, expected) == 0;
    }
    assert_int_equal(matches, 1);
    assert_done(nixl_capi_params_destroy_iterator(iter));
    assert_done(nixl_capi_destroy_params(params));
}

TEST(an_iterator_gives_each_parameter_and_says_whether_another_follows)
{
    nixl_capi_params_t params;
    bool is_empty, has_next;
    assert_done(nixl_capi_create_params(&params));
    assert_done(nixl_capi_params_is_empty(params, &is_empty));
    assert_true(is_empty);
    assert_done(nixl_capi_params_add(params, "a", "replaced"));
    assert_done(nixl_capi_params_add(params, "b", "2"));
    assert_done(nixl_capi_params_add(params, "a", "1"));
    assert_done(nixl_capi_params_is_empty(params, &is_empty));
    assert_false(is_empty);

    nixl_capi_param_iter_t iter;
    const char *key, *value;
    assert_done(nixl_capi_params_create_iterator(params, &iter));
    assert_done(nixl_capi_params_iterator_next(iter, &key, &value, &has_next));
    assert_true(has_next);
    assert_done(nixl_capi_params_iterator_next(iter, &key, &value, &has_next));
    assert_false(has_next);
    key = NULL;
    has_next = true;
    assert_done(nixl_capi_params_iterator_next(iter, &key, &value, &has_next));
    assert_false(has_next);
    assert_null(key);
    assert_done(nixl_capi_params_destroy_iterator(iter));
    assert_parameter(params, "a", "1");
}

TEST(optional_arguments_give_back_what_was_set)
{
    nixl_capi_opt_args_t args;
    bool has_notification, skips_merge;
    void *bytes;
    size_t size;
    assert_done(nixl_capi_create_opt_args(&args));
    assert_done(nixl_capi_opt_args_get_has_notif(args, &has_notification));
    assert_done(nixl_capi_opt_args_get_skip_desc_merge(args, &skips_merge));
    assert_done(nixl_capi_opt_args_get_notif_msg(args, &bytes, &size));
    assert_true(!has_notification && !skips_merge && !bytes && !size);

    assert_done(nixl_capi_opt_args_set_has_notif(args, true));
    assert_done(nixl_capi_opt_args_set_skip_desc_merge(args, true));
    assert_done(nixl_capi_opt_args_get_has_notif(args, &has_notification));
    assert_done(nixl_capi_opt_args_get_skip_desc_merge(args, &skips_merge));
    assert_true(has_notification && skips_merge);
    assert_done(nixl_capi_opt_args_set_notif_msg(args, "a\0b", 3));
    assert_done(nixl_capi_opt_args_set_custom_param(args, "xy", 2));
    assert_done(nixl_capi_opt_args_get_notif_msg(args, &bytes, &size));
    assert_true(size == 3 && memcmp(bytes, "a\0b", 3) == 0);
    free(bytes);
    assert_done(nixl_capi_opt_args_get_custom_param(args, &bytes, &size));
    assert_true(size == 2 && memcmp(bytes, "xy", 2) == 0);
    free(bytes);
    assert_done(nixl_capi_opt_args_set_custom_param(args, NULL, 0));
    assert_done(nixl_capi_opt_args_get_custom_param(args, &bytes, &size));
    assert_true(!bytes && !size);
    assert_done(nixl_capi_destroy_opt_args(args));
}

TEST(a_transfer_list_grows_and_shrinks)
{
    nixl_capi_xfer_dlist_t list = blocks_of(NULL);
    nixl_capi_mem_type_t type;
    size_t count;
    bool is_empty;
    assert_done(nixl_capi_xfer_dlist_get_type(list, &type));
    assert_int_equal(type, NIXL_CAPI_MEM_DRAM);
    assert_done(nixl_capi_xfer_dlist_rem_desc(list, BLOCKS - 1));
    assert_code(nixl_capi_xfer_dlist_rem_desc(list, BLOCKS - 1), NIXL_CAPI_ERROR_BACKEND);
    assert_code(nixl_capi_xfer_dlist_rem_desc(list, -1), NIXL_CAPI_ERROR_BACKEND);
    assert_code(nixl_capi_xfer_dlist_resize(list, SIZE_MAX), NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_xfer_dlist_desc_count(list, &count));
    assert_int_equal(count, BLOCKS - 1);
    assert_done(nixl_capi_xfer_dlist_resize(list, 1));
    assert_done(nixl_capi_xfer_dlist_trim(list));
    assert_done(nixl_capi_xfer_dlist_print(list));
    assert_done(nixl_capi_xfer_dlist_len(list, &count));
    assert_int_equal(count, 1);
    assert_done(nixl_capi_xfer_dlist_clear(list));
    assert_done(nixl_capi_xfer_dlist_trim(list));
    assert_done(nixl_capi_xfer_dlist_is_empty(list, &is_empty));
    assert_true(is_empty);
    assert_done(nixl_capi_destroy_xfer_dlist(list));
}

TEST(a_registration_list_grows_and_shrinks)
{
    nixl_capi_reg_dlist_t list;
    nixl_capi_mem_type_t type;
    size_t count;
    bool is_empty;
    assert_done(nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_OBJECT, &list));
    assert_done(nixl_capi_reg_dlist_get_type(list, &type));
    assert_int_equal(type, NIXL_CAPI_MEM_OBJECT);
    for (size_t i = 0; i < 4; i++)
        assert_done(nixl_capi_reg_dlist_add_desc(list, 0, BLOCK, i, "key", 3));
    assert_done(nixl_capi_reg_dlist_rem_desc(list, 1));
    assert_code(nixl_capi_reg_dlist_rem_desc(list, 3), NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_reg_dlist_resize(list, 100));
    assert_done(nixl_capi_reg_dlist_resize(list, 2));
    assert_done(nixl_capi_reg_dlist_trim(list));
    assert_done(nixl_capi_reg_dlist_print(list));
    assert_done(nixl_capi_reg_dlist_desc_count(list, &count));
    assert_int_equal(count, 2);
    assert_done(nixl_capi_reg_dlist_clear(list));
    assert_done(nixl_capi_reg_dlist_is_empty(list, &is_empty));
    assert_true(is_empty);
    assert_done(nixl_capi_destroy_reg_dlist(list));
}

TEST(plugins_and_backends_describe_themselves)
{
    assert_false(nixl_capi_is_stub());
    nixl_capi_agent_t agent;
    assert_code(nixl_capi_create_agent("", &agent), NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_create_agent("alone", &agent));

    nixl_capi_string_list_t plugins;
    const char *name;
    size_t count, known = 0;
    assert_done(nixl_capi_get_available_plugins(agent, &plugins));
    assert_done(nixl_capi_string_list_size(plugins, &count));
    for (size_t i = 0; i < count; i++) {
        assert_done(nixl_capi_string_list_get(plugins, i, &name));
        known += strcmp(name, "UCX") == 0 || strcmp(name, "POSIX") == 0;
    }
    assert_int_equal(known, 2);
    assert_code(nixl_capi_string_list_get(plugins, count, &name), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_destroy_string_list(plugins));

    nixl_capi_params_t params;
    nixl_capi_mem_list_t mems;
    nixl_capi_backend_t backend;
    assert_code(nixl_capi_get_plugin_params(agent, "NONE", &mems, &params),
                NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_create_params(&params));
    assert_done(nixl_capi_params_add(params, "num_workers", "2"));
    assert_code(nixl_capi_create_backend(agent, "NONE", params, &backend), NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_create_backend(agent, "UCX", params, &backend));
    assert_code(nixl_capi_create_backend(agent, "UCX", params, &backend), NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_destroy_params(params));
    assert_done(nixl_capi_get_backend_params(agent, backend, &mems, &params));
    assert_parameter(params, "num_workers", "2");

    bool is_empty;
    nixl_capi_mem_type_t type;
    assert_done(nixl_capi_mem_list_is_empty(mems, &is_empty));
    assert_done(nixl_capi_mem_list_size(mems, &count));
    assert_true(!is_empty && count == 2);
    assert_code(nixl_capi_mem_list_get(mems, count, &type), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_mem_list_get(mems, 0, &type));
    assert_done(nixl_capi_mem_type_to_string(type, &name));
    assert_string_equal(name, "DRAM");
    assert_code(nixl_capi_mem_type_to_string(NIXL_CAPI_MEM_UNKNOWN + 1, &name),
                NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_destroy_mem_list(mems));
    assert_done(nixl_capi_destroy_backend(backend));
    assert_done(nixl_capi_destroy_agent(agent));
}

TEST(a_request_reads_and_reports_on_itself)
{
    nixl_capi_agent_t agent = initiator.agent;
    nixl_capi_xfer_dlist_t local = blocks_of(initiator.pool), remote = blocks_of(target.pool);
    nixl_capi_xfer_req_t request;
    assert_done(nixl_capi_xfer_dlist_rem_desc(local, BLOCKS - 1));
    assert_done(nixl_capi_xfer_dlist_rem_desc(remote, 0));
    assert_done(nixl_capi_agent_make_connection(agent, "target", NULL));
    assert_done(nixl_capi_create_xfer_req(agent, NIXL_CAPI_XFER_OP_READ, local, remote, "target",
                                          &request, NULL));
    assert_done(nixl_capi_destroy_xfer_dlist(local));
    assert_done(nixl_capi_destroy_xfer_dlist(remote));
    assert_code(nixl_capi_get_xfer_status(agent, request), NIXL_CAPI_ERROR_BACKEND);
    uint64_t before = clock_now() / MICROSECOND;
    complete(agent, request, NULL);
    assert_same_bytes(initiator.pool, target.pool + BLOCK, POOL - BLOCK);

    struct nixl_capi_xfer_telemetry_s telemetry;
    assert_done(nixl_capi_get_xfer_telemetry(agent, request, &telemetry));
    assert_int_equal(telemetry.total_bytes, POOL - BLOCK);
    assert_in_range(telemetry.start_time_us, before, clock_now() / MICROSECOND);
    assert_true(telemetry.desc_count && telemetry.xfer_duration_us);

    int64_t duration, margin;
    nixl_capi_cost_t method;
    assert_done(nixl_capi_estimate_xfer_cost(agent, request, NULL, &duration, &margin, &method));
    assert_code(method, NIXL_CAPI_COST_UNKNOWN);
    nixl_capi_backend_t backend;
    assert_done(nixl_capi_query_xfer_backend(agent, request, &backend));
    assert_done(nixl_capi_destroy_backend(backend));

    assert_code(nixl_capi_destroy_xfer_req(request), NIXL_CAPI_ERROR_INVALID_STATE);
    assert_done(nixl_capi_release_xfer_req(agent, request));
    assert_code(nixl_capi_release_xfer_req(agent, request), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_post_xfer_req(agent, request, NULL), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_destroy_xfer_req(request));
}

TEST(a_post_keeps_replaces_or_clears_the_notification)
{
    nixl_capi_agent_t agent = initiator.agent;
    nixl_capi_xfer_dlist_t local = blocks_of(initiator.pool), remote = blocks_of(target.pool);
    nixl_capi_xfer_dlist_handle_t from, to;
    assert_done(nixl_capi_prep_xfer_dlist(agent, "", local, &from, NULL));
    assert_done(nixl_capi_prep_xfer_dlist(agent, "target", remote, &to, NULL));
    nixl_capi_opt_args_t args = notifying("first", 5);
    nixl_capi_xfer_req_t request;
    assert_done(nixl_capi_make_xfer_req(agent, NIXL_CAPI_XFER_OP_WRITE, from, (int[]){0, 5}, 2, to,
                                        (int[]){7, 2}, 2, &request, args));
    fill_pattern(initiator.pool, POOL, 2);
    complete(agent, request, NULL);
    assert_done(nixl_capi_opt_args_set_notif_msg(args, "second", 6));
    complete(agent, request, args);
    assert_done(nixl_capi_opt_args_set_has_notif(args, false));
    complete(agent, request, args);
    complete(agent, request, NULL);
    assert_done(nixl_capi_gen_notif(agent, "target", "a\0b", 3, NULL));
    assert_done(nixl_capi_gen_notif(agent, "target", NULL, 0, NULL));

    nixl_capi_notif_map_t map;
    assert_done(nixl_capi_create_notif_map(&map));
    assert_eventually(collect(map) >= 4);
    assert_message(map, 0, "first", 5);
    assert_message(map, 1, "second", 6);
    assert_message(map, 2, "a\0b", 3);
    assert_message(map, 3, "", 0);
    assert_same_bytes(target.pool + 7 * BLOCK, initiator.pool, BLOCK);
    assert_same_bytes(target.pool + 2 * BLOCK, initiator.pool + 5 * BLOCK, BLOCK);

    const char *sender;
    const void *message;
    size_t size;
    assert_done(nixl_capi_notif_map_get_agent_at(map, 0, &sender));
    assert_string_equal(sender, "initiator");
    assert_code(nixl_capi_notif_map_get_agent_at(map, 1, &sender), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_notif_map_get_notifs_size(map, "nobody", &size),
                NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_notif_map_get_notif(map, "initiator", 4, &message, &size),
                NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_notif_map_clear(map));
    assert_int_equal(collect(map), 0);

    assert_done(nixl_capi_destroy_notif_map(map));
    discard(agent, request);
    assert_done(nixl_capi_destroy_opt_args(args));
    assert_done(nixl_capi_release_xfer_dlist_handle(agent, from));
    assert_done(nixl_capi_release_xfer_dlist_handle(agent, to));
    assert_done(nixl_capi_destroy_xfer_dlist(local));
    assert_done(nixl_capi_destroy_xfer_dlist(remote));
}

TEST(bad_requests_are_refused)
{
    nixl_capi_agent_t agent = initiator.agent;
    nixl_capi_xfer_dlist_t local = blocks_of(initiator.pool), remote = blocks_of(target.pool);
    nixl_capi_xfer_dlist_handle_t from, to;
    nixl_capi_xfer_req_t request = NULL;
    assert_code(nixl_capi_prep_xfer_dlist(agent, "nobody", remote, &to, NULL),
                NIXL_CAPI_ERROR_NOT_FOUND);
    assert_code(nixl_capi_prep_xfer_dlist(agent, "target", local, &to, NULL),
                NIXL_CAPI_ERROR_NOT_FOUND);
    assert_done(nixl_capi_prep_xfer_dlist(agent, "", local, &from, NULL));
    assert_done(nixl_capi_prep_xfer_dlist(agent, "target", remote, &to, NULL));
    const int indices[] = {0, 1, BLOCKS, -1};
    const struct {
        nixl_capi_xfer_op_t operation;
        size_t first, local_count, remote_count;
    } cases[] = {{NIXL_CAPI_XFER_OP_READ, 2, 1, 1},
                 {NIXL_CAPI_XFER_OP_READ, 3, 1, 1},
                 {NIXL_CAPI_XFER_OP_READ, 0, 1, 2},
                 {NIXL_CAPI_XFER_OP_WRITE + 1, 0, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_code(nixl_capi_make_xfer_req(agent, cases[i].operation, from,
                                            indices + cases[i].first, cases[i].local_count, to,
                                            indices, cases[i].remote_count, &request, NULL),
                    NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_create_xfer_req(agent, NIXL_CAPI_XFER_OP_READ, local, remote, "nobody",
                                          &request, NULL),
                NIXL_CAPI_ERROR_BACKEND);
    assert_code(nixl_capi_create_xfer_req(agent, NIXL_CAPI_XFER_OP_WRITE + 1, local, remote,
                                          "target", &request, NULL),
                NIXL_CAPI_ERROR_BACKEND);
    assert_null(request);
    assert_code(nixl_capi_gen_notif(agent, "nobody", "x", 1, NULL), NIXL_CAPI_ERROR_NOT_FOUND);
    assert_code(nixl_capi_agent_make_connection(agent, "nobody", NULL), NIXL_CAPI_ERROR_NOT_FOUND);

    /* The target captures no telemetry. */
    struct nixl_capi_xfer_telemetry_s telemetry;
    assert_done(nixl_capi_create_xfer_req(target.agent, NIXL_CAPI_XFER_OP_READ, remote, remote,
                                          "target", &request, NULL));
    assert_code(nixl_capi_get_xfer_telemetry(target.agent, request, &telemetry),
                NIXL_CAPI_ERROR_NO_TELEMETRY);
    discard(target.agent, request);

    assert_done(nixl_capi_release_xfer_dlist_handle(agent, from));
    assert_done(nixl_capi_release_xfer_dlist_handle(agent, to));
    assert_done(nixl_capi_destroy_xfer_dlist(local));
    assert_done(nixl_capi_destroy_xfer_dlist(remote));
}

TEST(a_list_of_an_unknown_kind_of_memory_is_refused_where_it_is_used)
{
    const nixl_capi_mem_type_t types[] = {NIXL_CAPI_MEM_UNKNOWN, 1000, -1};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        nixl_capi_reg_dlist_t registered;
        nixl_capi_xfer_dlist_t list;
        nixl_capi_xfer_dlist_handle_t prepared;
        assert_done(nixl_capi_create_reg_dlist(types[i], &registered));
        assert_done(
            nixl_capi_reg_dlist_add_desc(registered, (uintptr_t)target.pool, BLOCK, 0, NULL, 0));
        assert_code(nixl_capi_register_mem(target.agent, registered, NULL),
                    NIXL_CAPI_ERROR_INVALID_PARAM);
        assert_done(nixl_capi_destroy_reg_dlist(registered));
        assert_done(nixl_capi_create_xfer_dlist(types[i], &list));
        assert_done(nixl_capi_xfer_dlist_add_desc(list, (uintptr_t)target.pool, BLOCK, 0));
        assert_code(nixl_capi_prep_xfer_dlist(target.agent, "", list, &prepared, NULL),
                    NIXL_CAPI_ERROR_INVALID_PARAM);
        assert_done(nixl_capi_destroy_xfer_dlist(list));
    }
}

TEST(damaged_metadata_is_refused_and_partial_metadata_loads)
{
    nixl_capi_xfer_dlist_t blocks = blocks_of(initiator.pool);
    char *metadata, *name = NULL;
    size_t size;
    assert_done(nixl_capi_get_local_partial_md(initiator.agent, initiator.registered,
                                               (void **)&metadata, &size, NULL));
    assert_code(nixl_capi_load_remote_md(target.agent, metadata, 0, &name),
                NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_load_remote_md(target.agent, metadata, size / 2, &name),
                NIXL_CAPI_ERROR_BACKEND);
    assert_code(nixl_capi_load_remote_md(target.agent, "no metadata", 11, &name),
                NIXL_CAPI_ERROR_BACKEND);
    assert_null(name);
    assert_code(nixl_capi_check_remote_md(target.agent, "initiator", NULL),
                NIXL_CAPI_ERROR_NOT_FOUND);
    load(&target, metadata, size, "initiator");
    assert_done(nixl_capi_check_remote_md(target.agent, "initiator", blocks));
    assert_code(nixl_capi_check_remote_md(initiator.agent, "target", blocks),
                NIXL_CAPI_ERROR_NOT_FOUND);
    assert_done(nixl_capi_invalidate_remote_md(target.agent, "initiator"));
    assert_code(nixl_capi_invalidate_remote_md(target.agent, "initiator"),
                NIXL_CAPI_ERROR_NOT_FOUND);
    assert_done(nixl_capi_destroy_xfer_dlist(blocks));
}

/* A port that stays ours while `holder` is open, and on which an agent can listen. */
static uint16_t reserve_port(int *holder)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    *holder = socket(AF_INET, SOCK_STREAM, 0);
    require(*holder >= 0);
    require(setsockopt(*holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    require(bind(*holder, (struct sockaddr *)&address, size) == 0);
    require(getsockname(*holder, (struct sockaddr *)&address, &size) == 0);
    return ntohs(address.sin_port);
}

TEST(metadata_travels_to_and_from_a_listener)
{
    int holder;
    uint16_t port = reserve_port(&holder);
    nixl_capi_agent_config_t config = {.enable_listen_thread = true, .listen_port = port};
    struct side server = start("server", config);
    close(holder);
    nixl_capi_agent_t second;
    assert_code(nixl_capi_create_configured_agent("second", &config, &second),
                NIXL_CAPI_ERROR_BACKEND);
    struct side client = start("client", (nixl_capi_agent_config_t){.enable_listen_thread = true});

    nixl_capi_opt_args_t place;
    assert_done(nixl_capi_create_opt_args(&place));
    assert_done(nixl_capi_opt_args_set_ip_addr(place, "127.0.0.1"));
    assert_done(nixl_capi_opt_args_set_port(place, port));
    assert_done(nixl_capi_fetch_remote_md(client.agent, "nobody", place));
    assert_eventually(nixl_capi_check_remote_md(client.agent, "nobody", NULL) ==
                      NIXL_CAPI_ERROR_BACKEND);
    assert_done(nixl_capi_fetch_remote_md(client.agent, "server", place));
    assert_eventually(nixl_capi_check_remote_md(client.agent, "server", NULL) == NIXL_CAPI_SUCCESS);
    assert_done(nixl_capi_send_local_md(client.agent, place));
    assert_eventually(nixl_capi_check_remote_md(server.agent, "client", NULL) == NIXL_CAPI_SUCCESS);
    assert_done(nixl_capi_invalidate_local_md(client.agent, place));
    assert_eventually(nixl_capi_check_remote_md(server.agent, "client", NULL) ==
                      NIXL_CAPI_ERROR_NOT_FOUND);
    assert_done(nixl_capi_send_local_partial_md(client.agent, client.registered, place));
    assert_eventually(nixl_capi_check_remote_md(server.agent, "client", NULL) == NIXL_CAPI_SUCCESS);
    assert_done(nixl_capi_destroy_opt_args(place));
    stop(&client);
    stop(&server);
}

TEST(a_file_is_written_and_then_found)
{
    nixl_capi_agent_t agent = target.agent;
    char path[] = "/tmp/towline-capi-XXXXXX";
    int fd = mkstemp(path);
    require(fd >= 0);
    nixl_capi_backend_t posix = add_backend(agent, "POSIX");
    nixl_capi_opt_args_t args;
    assert_done(nixl_capi_create_opt_args(&args));
    assert_done(nixl_capi_opt_args_add_backend(args, posix));
    assert_done(nixl_capi_destroy_backend(posix));
    nixl_capi_reg_dlist_t files;
    assert_done(nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_FILE, &files));
    assert_done(nixl_capi_reg_dlist_add_desc(files, 0, POOL, fd, NULL, 0));
    assert_done(nixl_capi_register_mem(agent, files, args));
    assert_done(nixl_capi_register_mem(agent, target.registered, args));

    nixl_capi_xfer_dlist_t memory = blocks_of(target.pool), file;
    assert_done(nixl_capi_create_xfer_dlist(NIXL_CAPI_MEM_FILE, &file));
    for (size_t i = 0; i < BLOCKS; i++)
        assert_done(nixl_capi_xfer_dlist_add_desc(file, i * BLOCK, BLOCK, fd));
    nixl_capi_xfer_req_t request;
    assert_done(nixl_capi_create_xfer_req(agent, NIXL_CAPI_XFER_OP_WRITE, memory, file, "target",
                                          &request, args));
    complete(agent, request, NULL);
    discard(agent, request);
    assert_int_equal(pread(fd, initiator.pool, POOL, 0), POOL);
    assert_same_bytes(initiator.pool, target.pool, POOL);
    assert_done(nixl_capi_deregister_mem(agent, files, args));
    assert_code(nixl_capi_deregister_mem(agent, files, args), NIXL_CAPI_ERROR_NOT_FOUND);

    assert_done(nixl_capi_reg_dlist_rem_desc(files, 0));
    assert_done(nixl_capi_reg_dlist_add_desc(files, 0, 0, 0, path, strlen(path)));
    assert_done(nixl_capi_reg_dlist_add_desc(files, 0, 0, 0, path, strlen(path) - 1));
    nixl_capi_query_resp_list_t responses;
    nixl_capi_params_t facts;
    size_t count;
    bool exists;
    assert_done(nixl_capi_create_query_resp_list(&responses));
    assert_code(nixl_capi_query_mem(agent, files, responses, NULL), NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_done(nixl_capi_query_mem(agent, files, responses, args));
    assert_done(nixl_capi_query_mem(agent, files, responses, args));
    unlink(path);
    assert_done(nixl_capi_query_resp_list_size(responses, &count));
    assert_int_equal(count, 2);
    assert_done(nixl_capi_query_resp_list_get_params(responses, 0, &facts));
    assert_parameter(facts, "size", "32768");
    assert_done(nixl_capi_query_resp_list_has_value(responses, 1, &exists));
    assert_false(exists);
    assert_code(nixl_capi_query_resp_list_get_params(responses, 1, &facts),
                NIXL_CAPI_ERROR_INVALID_PARAM);
    assert_code(nixl_capi_query_resp_list_has_value(responses, 2, &exists),
                NIXL_CAPI_ERROR_INVALID_PARAM);

    assert_done(nixl_capi_destroy_query_resp_list(responses));
    assert_done(nixl_capi_destroy_xfer_dlist(memory));
    assert_done(nixl_capi_destroy_xfer_dlist(file));
    assert_done(nixl_capi_destroy_reg_dlist(files));
    assert_done(nixl_capi_destroy_opt_args(args));
    close(fd);
}

TEST(views_are_made_of_local_and_remote_gpu_memory)
{

    uintptr_t address = standin_alloc(0, STANDIN_BLOCK, POOL, 0);
    nixl_capi_reg_dlist_t registered;
    assert_done(nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_VRAM, &registered));
    assert_done(nixl_capi_reg_dlist_add_desc(registered, address, POOL, 0, NULL, 0));
    assert_done(nixl_capi_register_mem(initiator.agent, registered, NULL));
    assert_done(nixl_capi_register_mem(target.agent, registered, NULL));
    void *metadata;
    size_t size;
    assert_done(nixl_capi_get_local_md(target.agent, &metadata, &size));
    load(&initiator, metadata, size, "target");

    nixl_capi_xfer_dlist_t local;
    nixl_capi_mem_view_t view = NULL;
    assert_done(nixl_capi_create_xfer_dlist(NIXL_CAPI_MEM_VRAM, &local));
    assert_done(nixl_capi_xfer_dlist_add_desc(local, address, BLOCK, 0));
    assert_done(nixl_capi_prep_mem_view_local(initiator.agent, local, &view, NULL));
    assert_non_null(view);
    assert_done(nixl_capi_release_mem_view(initiator.agent, view));
    assert_done(nixl_capi_destroy_xfer_dlist(local));

    nixl_capi_remote_dlist_t remote;
    assert_done(nixl_capi_create_remote_dlist(NIXL_CAPI_MEM_VRAM, &remote));
    assert_done(nixl_capi_remote_dlist_add_desc(remote, 0, 0, 0, NULL));
    assert_done(nixl_capi_remote_dlist_add_desc(remote, address, BLOCK, 0, "target"));
    assert_done(nixl_capi_prep_mem_view_remote(initiator.agent, remote, &view, NULL));
    assert_done(nixl_capi_release_mem_view(initiator.agent, view));
    assert_done(nixl_capi_remote_dlist_add_desc(remote, address, BLOCK, 0, "nobody"));
    assert_code(nixl_capi_prep_mem_view_remote(initiator.agent, remote, &view, NULL),
                NIXL_CAPI_ERROR_NOT_FOUND);
    assert_done(nixl_capi_destroy_remote_dlist(remote));

    assert_done(nixl_capi_deregister_mem(initiator.agent, registered, NULL));
    assert_done(nixl_capi_deregister_mem(target.agent, registered, NULL));
    assert_done(nixl_capi_destroy_reg_dlist(registered));
    standin_free(address);
}

/* NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange) */

#define WITH_PAIR(test) cmocka_unit_test_setup_teardown(test, start_pair, stop_pair)

int main(void)
{
    setenv("TOWLINE_INTERFACES", "lo", true);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_iterator_gives_each_parameter_and_says_whether_another_follows),
        cmocka_unit_test(optional_arguments_give_back_what_was_set),
        cmocka_unit_test(a_transfer_list_grows_and_shrinks),
        cmocka_unit_test(a_registration_list_grows_and_shrinks),
        cmocka_unit_test(plugins_and_backends_describe_themselves),
        WITH_PAIR(a_request_reads_and_reports_on_itself),
        WITH_PAIR(a_post_keeps_replaces_or_clears_the_notification),
        WITH_PAIR(bad_requests_are_refused),
        WITH_PAIR(a_list_of_an_unknown_kind_of_memory_is_refused_where_it_is_used),
        WITH_PAIR(damaged_metadata_is_refused_and_partial_metadata_loads),
        cmocka_unit_test(metadata_travels_to_and_from_a_listener),
        WITH_PAIR(a_file_is_written_and_then_found),
        WITH_PAIR(views_are_made_of_local_and_remote_gpu_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
