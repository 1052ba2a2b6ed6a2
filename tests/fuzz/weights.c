/* What the two ends of a pull take from each other: manifests, which are also planned against, and
 * the calls to a publisher. */
#include "fuzz.h"
#include "weights/model.h"
#include "weights/plan.h"

static const uint64_t shape[] = {3, 5};
static float values[15];
static const tl_tensor tensors[] = {
    {"a", values, 0, TL_DTYPE_FLOAT32, 2, shape},
    {"b", values, 0, TL_DTYPE_FLOAT32, 2, shape, (int64_t[]){4, 12}, (uint64_t[]){9, 10}, shape},
    {"b", values, 0, TL_DTYPE_FLOAT32, 2, (uint64_t[]){9, 10}, (int64_t[]){0, 4}},
    {"c", values, 0, TL_DTYPE_INT64}};
static tl_agent *agent;

static void clean_up(void)
{
    tl_agent_release(agent);
}

static void plan_against(const tl_model *model, struct reader *input)
{
    uint8_t *bytes = memcpy(allocate(model->manifest.iov_len), model->manifest.iov_base,
                            model->manifest.iov_len);
    size_t size = model->manifest.iov_len - read_u8(input);
    while (input->left) {
        size_t at = read_u16(input) % size;
        bytes[at] = read_u8(input);
    }
    struct source source = {tl_agent_self(agent)};
    struct matches matches = {0};
    struct plan plan = {0};
    if (!manifest_decode(&source.manifest, bytes, size) &&
        !matches_make(&matches, &model->tensors.shards, &source, 1, "there") &&
        !plan_make(&plan, &matches, &source, 1, SOURCE_PUBLISHERS, 0)) {
        uint64_t planned = 0;
        for (const struct slice *at = plan.slices; at < plan.slices + plan.slice_count; at++) {
            require(box_is_within(&at->box, at->need) && box_is_within(&at->box, at->held));
            planned += box_volume(&at->box) * tl_dtype_size(at->need->dtype);
        }
        require(planned == plan.bytes);
    }
    plan_free(&plan);
    matches_free(&matches);
    shards_free(&source.manifest.shards);
    free(bytes);
}

/* The version is always the model's, since any other is refused or held at once. */
static void make_calls(const tl_model *model, struct reader *input)
{
    struct remote_call call = {0};
    while (input->left) {
        uint8_t request[MESSAGE_HEAD_SIZE + UINT8_MAX], *next = request;
        write_u8(&next, read_u8(input) % 8);
        write_u64(&next, read_u8(input) % 4);
        write_u64(&next, 1);
        struct reader rest = read_part(input, read_u8(input));
        write_bytes(&next, rest.next, rest.left);
        assert_ok(call_post(&call, tl_agent_self(agent), model->callee.key, request,
                            (size_t)(next - request)));
        require(tl_transfer_wait(call.transfer, PATIENCE) != TL_PENDING);
    }
    call_release(&call);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (!agent) {
        assert_ok(tl_agent_create("trainer", &(tl_option){"transports", "shm"}, 1, &agent));
        atexit(clean_up);
    }
    struct reader input = {bytes, size};
    tl_model *model;
    assert_ok(tl_model_publish(agent, "policy", tensors, COUNT_OF(tensors), 1, &model));
    (read_u8(&input) % 2 ? make_calls : plan_against)(model, &input);
    tl_model_release(model);
    return 0;
}
