/* Pulls through the C API, with every thread in one process, where the sanitizers see them all. */
#include "agent/service.h"
#include "support/fixture.h"
#include "weights/messages.h"
#include "weights/pull.h"

#include <pthread.h>

#define ROWS 1280
#define COLUMNS 2048
#define ELEMENTS ((size_t)ROWS * COLUMNS)
#define RECEIVERS 3

static const uint64_t shape[] = {ROWS, COLUMNS};

/* Every value is exact in bf16. */
static float element(size_t index, uint64_t version)
{
    return (float)((index * 7 + index / COLUMNS + version) % 251);
}

struct trainer {
    tl_agent *agent;
    tl_model *model;
    float *values;
};

static void fill(const struct trainer *trainer, uint64_t version)
{
    for (size_t i = 0; i < ELEMENTS; i++)
        trainer->values[i] = element(i, version);
}

static struct trainer trainer_open(const char *transports)
{
    struct trainer trainer = {.values = allocate(ELEMENTS * sizeof(float))};
    tl_tensor tensor = {"w", trainer.values, 0, TL_DTYPE_FLOAT32, 2, shape};
    fill(&trainer, 1);
    assert_ok(agent_create("trainer", transports, &trainer.agent));
    assert_ok(tl_model_publish(trainer.agent, "policy", &tensor, 1, 1, &trainer.model));
    return trainer;
}

static void trainer_close(const struct trainer *trainer)
{
    tl_model_release(trainer->model);
    tl_agent_release(trainer->agent);
    free(trainer->values);
}

struct receiver {
    tl_agent *agent;
    tl_peer *peer;
    tl_pull *pull;
    uint16_t *values;
};

static struct receiver receiver_open(const struct trainer *trainer)
{
    struct receiver receiver = {.values = allocate(ELEMENTS * sizeof(uint16_t))};
    tl_tensor tensor = {"w", receiver.values, 0, TL_DTYPE_BFLOAT16, 2, shape};
    struct blob metadata = agent_metadata(trainer->agent);
    assert_ok(agent_create("server", "", &receiver.agent));
    assert_ok(tl_peer_add(receiver.agent, metadata.bytes, metadata.size, &receiver.peer));
    assert_ok(
        tl_pull_create(receiver.agent, "policy", &receiver.peer, 1, &tensor, 1, &receiver.pull));
    return receiver;
}

static void receiver_close(const struct receiver *receiver)
{
    tl_pull_release(receiver->pull);
    tl_peer_release(receiver->peer);
    tl_agent_release(receiver->agent);
    free(receiver->values);
}

static void assert_has_version(const struct receiver *receiver, uint64_t version)
{
    tl_pull_info info;
    assert_ok(tl_pull_wait(receiver->pull, PATIENCE));
    assert_ok(tl_pull_describe(receiver->pull, &info, sizeof info));
    require(info.version == version && info.bytes_done == ELEMENTS * sizeof(uint16_t));
    for (size_t i = 0; i < ELEMENTS; i += ROUNDS(1, 61)) {
        uint32_t bits;
        memcpy(&bits, &(float){element(i, version)}, sizeof bits);
        require(receiver->values[i] == bits >> 16);
    }
}

static void check_chain(const char *transports)
{
    struct trainer trainer = trainer_open(transports);
    struct receiver receivers[RECEIVERS];
    for (size_t i = 0; i < RECEIVERS; i++)
        receivers[i] = receiver_open(&trainer);
    for (uint64_t version = 2; version <= 3; version++) {
        /* The pulls all wait for the update, and so start together. */
        assert_ok(tl_model_begin_update(trainer.model, &(tl_patience){PATIENCE}));
        for (size_t i = 0; i < RECEIVERS; i++)
            assert_ok(tl_pull_post(receivers[i].pull));
        assert_status(tl_pull_post(receivers->pull), TL_ERR_BUSY);
        fill(&trainer, version);
        assert_status(tl_pull_wait(receivers->pull, 0), TL_PENDING);
        assert_ok(tl_model_end_update(trainer.model, true));
        for (size_t i = 0; i < RECEIVERS; i++)
            assert_has_version(&receivers[i], version);
    }
    for (size_t i = 0; i < RECEIVERS; i++)
        receiver_close(&receivers[i]);
    trainer_close(&trainer);
}

TEST(receivers_that_start_together_each_get_the_version)
{
    check_chain("transports=shm");
    check_chain("transports=tcp");
}

static void *close_agent(void *agent)
{
    tl_agent_close(agent);
    return NULL;
}

TEST(either_end_may_close_at_any_moment)
{
    for (int round = 0; round < 8; round++) {
        struct trainer trainer = trainer_open("");
        struct receiver first = receiver_open(&trainer), second = receiver_open(&trainer);
        assert_ok(tl_pull_post(first.pull));
        assert_ok(tl_pull_post(second.pull));
        pause_for((int64_t)random_below(ROUNDS(4, 30) * MILLISECOND));
        pthread_t thread;
        require(
            !pthread_create(&thread, NULL, close_agent, round % 2 ? trainer.agent : first.agent));
        assert_ok(round % 2 ? tl_model_close(trainer.model) : tl_pull_close(first.pull));
        pthread_join(thread, NULL);
        tl_status status = tl_pull_wait(second.pull, PATIENCE);
        if (round % 2 == 0 || !status)
            assert_has_version(&second, 1);
        require(status != TL_PENDING && tl_pull_wait(first.pull, PATIENCE) != TL_PENDING);
        receiver_close(&first);
        receiver_close(&second);
        trainer_close(&trainer);
    }
}

static int is_interrupted(void *argument)
{
    return true;
}

static tl_status ask(const struct receiver *receiver, struct remote_call *call, uint64_t key,
                     enum message type, const void *rest, size_t size)
{
    uint8_t request[256], *next = message_head(request, type, &(tl_pull){.id = 7}, 1);
    write_bytes(&next, rest, size);
    return call_post(call, receiver->peer, key, request, (size_t)(next - request))
               ?: tl_transfer_wait(call->transfer, PATIENCE);
}

TEST(a_publisher_serves_only_sound_calls_that_have_its_key)
{
    struct trainer trainer = trainer_open("");
    struct receiver receiver = receiver_open(&trainer);
    struct remote_call call = {0};
    tl_model_info info;
    assert_ok(tl_model_describe(trainer.model, &info, sizeof info));
    assert_fails(ask(&receiver, &call, info.region + 1, MESSAGE_JOIN, "", 0), TL_ERR_STALE,
                 "withdrawn");
    assert_fails(ask(&receiver, &call, info.region, MESSAGE_OPEN, "", 0), TL_ERR_PROTOCOL,
                 "malformed");

    /* A tensor that there is not, a box past the end, and one that no slot holds. */
    const uint64_t boxes[][5] = {{1, 0, 1, 0, 1}, {0, ROWS - 1, 2, 0, 1}, {0, 0, ROWS, 0, COLUMNS}};
    for (size_t i = 0; i < COUNT_OF(boxes); i++) {
        uint8_t list[8 + CAST_BOX_SIZE(2)] = {0}, *next = list + 8;
        write_u32(&next, boxes[i][0]);
        write_u8(&next, TL_DTYPE_BFLOAT16);
        for (size_t number = 1; number < 5; number++)
            write_u64(&next, boxes[i][number]);
        assert_fails(ask(&receiver, &call, info.region, MESSAGE_CAST, list, sizeof list),
                     TL_ERR_PROTOCOL, "malformed list");
    }

    /* An update that is interrupted while it waits for a pin has no effect. */
    assert_ok(ask(&receiver, &call, info.region, MESSAGE_BEGIN, "", 0));
    assert_status(tl_model_begin_update(trainer.model, &(tl_patience){TL_FOREVER, is_interrupted}),
                  TL_ERR_CANCELLED);
    assert_status(tl_model_end_update(trainer.model, true), TL_ERR_INVALID);
    call_release(&call);
    assert_fails(tl_pull_wait(receiver.pull, 0), TL_ERR_INVALID, "not been posted");
    assert_ok(tl_pull_post(receiver.pull));
    assert_has_version(&receiver, 1);
    receiver_close(&receiver);
    trainer_close(&trainer);
}

TEST(a_tensor_that_cannot_be_registered_is_named)
{
    tl_agent *agent;
    tl_model *model;
    static float values[4];
    const uint64_t four = 4;
    tl_tensor tensors[] = {{"sound", values, 0, TL_DTYPE_FLOAT32, 1, &four},
                           {"unmapped", (void *)4096, 0, TL_DTYPE_FLOAT32, 1, &four}};
    assert_ok(agent_create("trainer", "", &agent));
    assert_fails(tl_model_publish(agent, "policy", tensors, 2, 1, &model), TL_ERR_RANGE,
                 "'unmapped'");
    tensors[1].strides = &(int64_t){INT64_MIN};
    assert_fails(tl_model_publish(agent, "policy", tensors, 2, 1, &model), TL_ERR_RANGE, "strides");
    tensors[1].dtype = 0;
    assert_fails(tl_model_publish(agent, "policy", tensors, 2, 1, &model), TL_ERR_INVALID, "dtype");
    require(!agent_info(agent).regions);
    tl_agent_release(agent);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(receivers_that_start_together_each_get_the_version),
        CASE(either_end_may_close_at_any_moment),
        CASE(a_publisher_serves_only_sound_calls_that_have_its_key),
        CASE(a_tensor_that_cannot_be_registered_is_named),
    };
    return RUN_SUITE(tests, "shm");
}
