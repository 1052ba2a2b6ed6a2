/* The publisher's calls. serve.c answers the pulls. */
#include "weights/model.h"

#include "platform/patience.h"
#include "platform/text.h"
#include "weights/manifest.h"

#include <inttypes.h>
#include <stdio.h>

static tl_model *model_of(struct lifetime *lifetime)
{
    return CONTAINER_OF(lifetime, tl_model, lifetime);
}

static void stop(struct lifetime *lifetime)
{
    tl_model *model = model_of(lifetime);
    context_lock(lifetime->context);
    if (model->is_listed)
        DL_DELETE(agent_callees(lifetime->agent)->list, &model->callee);
    calls_dismiss(&model->beginning);
    calls_dismiss(&model->casters.queue);
    model_drop_pins(model);
    pthread_cond_broadcast(&model->casters.has_work);
    context_unlock(lifetime->context);
    casters_join(model);
}

static tl_status deregister(struct lifetime *lifetime)
{
    tl_model *model = model_of(lifetime);
    const struct tensors *tensors = &model->tensors;
    agent_deregister_many(lifetime->agent, &model->callee.key, 1);
    buffer_close(&model->casters.buffer, lifetime->agent);
    return agent_deregister_many(lifetime->agent, tensors->regions,
                                 tensors->regions ? tensors->spans.count : 0);
}

static void destroy(struct lifetime *lifetime)
{
    tl_model *model = model_of(lifetime);
    pthread_cond_destroy(&model->casters.has_work);
    tensors_free(&model->tensors);
    free(model->manifest.iov_base);
    free(model);
}

tl_status model_region_name(const char *name, char region_name[TL_MAX_NAME + 1])
{
    if (!text_is_name(name, strlen(name)) || strlen(name) > TL_MAX_MODEL_NAME)
        return FAIL(TL_ERR_INVALID, "a model's name is 1 to %d bytes, with no control characters",
                    TL_MAX_MODEL_NAME);
    snprintf(region_name, TL_MAX_NAME + 1, MODEL_REGION_PREFIX "%s", name);
    return TL_OK;
}

static tl_status make_manifest(tl_model *model)
{
    const struct tensors *tensors = &model->tensors;
    const struct shard **shards = malloc((tensors->shards.count + 1) * sizeof(struct shard *));
    if (!shards)
        return FAIL_NO_MEMORY("a manifest");
    for (size_t i = 0; i < tensors->shards.count; i++)
        shards[i] = &tensors->shards.at[i];
    tl_status status =
        manifest_encode(model->lifetime.agent, shards, tensors->shards.count, tensors->regions,
                        tensors->spans.count, model->casters.buffer.region, &model->manifest);
    free((void *)shards);
    return status;
}

/* The region and the callee come last, so a pull finds the model whole. */
static tl_status open_to_peers(tl_model *model, const char *region_name)
{
    tl_agent *agent = model->lifetime.agent;
    tl_status status = tl_register(agent, model->manifest.iov_base, model->manifest.iov_len,
                                   TL_REGION_READ_ONLY, region_name, &model->callee.key);
    if (status == TL_ERR_INVALID)
        return FAIL(status, "agent '%s' has published '%s' already; update that model, or close it",
                    model->lifetime.context->name, model->name);
    if (status || (status = lifetime_enter(&model->lifetime, "model")))
        return status;
    DL_APPEND(agent_callees(agent)->list, &model->callee);
    model->is_listed = true;
    context_unlock(model->lifetime.context);
    return TL_OK;
}

tl_status tl_model_publish(tl_agent *agent, const char *name, const tl_tensor *tensors,
                           size_t count, uint64_t version, tl_model **result)
{
    static const struct lifetime_ops ops = {stop, deregister, destroy};
    REQUIRE(agent && name && result);
    REQUIRE(tensors || !count);
    char region_name[TL_MAX_NAME + 1];
    tl_status status = agent_check_open(agent) ?: model_region_name(name, region_name);
    if (status)
        return status;
    if (!version || version > INT64_MAX)
        return FAIL(TL_ERR_INVALID, "a model's version is from 1 to 2^63 - 1");
    tl_model *model = calloc(1, sizeof *model);
    if (!model)
        return FAIL_NO_MEMORY("a model");
    lifetime_init(&model->lifetime, &ops, agent);
    model->callee = (struct callee){.called = model_called, .hung_up = model_hung_up};
    model->beginning.context = model->casters.queue.context = model->lifetime.context;
    model->version = version;
    condition_init(&model->casters.has_work);
    memcpy(model->name, name, strlen(name) + 1);
    status = tensors_register(&model->tensors, agent, tensors, count, TL_REGION_READ_ONLY)
                 ?: casters_start(model)
                 ?: make_manifest(model)
                 ?: lifetime_start(&model->lifetime)
                 ?: open_to_peers(model, region_name);
    if (status)
        lifetime_release(&model->lifetime);
    else
        *result = model;
    return status;
}

static bool has_no_pins(void *model)
{
    return !((tl_model *)model)->pins;
}

/* False if it was interrupted. Drops the lock. */
static bool await_pulls(tl_model *model, const tl_patience *patience)
{
    struct context *context = model->lifetime.context;
    int64_t now = clock_now(), until = clock_after(now, patience->timeout);
    while (!progress_sleep(&context->progress, has_no_pins, model,
                           now + patience_slice(patience, until - now)) &&
           (now = clock_now()) < until) {
        context_unlock(context);
        bool is_interrupted = patience_is_interrupted(patience);
        context_lock(context);
        if (is_interrupted)
            return false;
    }
    return true;
}

static void become_ready(tl_model *model)
{
    model->state = MODEL_READY;
    calls_retry(&model->beginning, &model->callee);
}

tl_status tl_model_begin_update(tl_model *model, const tl_patience *patience)
{
    REQUIRE(model && patience);
    struct context *context = model->lifetime.context;
    tl_status status = lifetime_enter(&model->lifetime, "model");
    if (status)
        return status;
    if (model->state != MODEL_READY) {
        context_unlock(context);
        return FAIL(TL_ERR_BUSY, "'%s' is being updated already", model->name);
    }
    model->state = MODEL_DRAINING;
    if (await_pulls(model, patience)) {
        if (model->pins)
            log_write(&context->log, LOG_WARN,
                      "updating '%s' after %g s, which fails %u pulls of version %" PRIu64,
                      model->name, clock_seconds(patience->timeout), HASH_COUNT(model->pins),
                      model->version);
        model->state = MODEL_WRITING;
        model_drop_pins(model);
    } else {
        become_ready(model);
        status = FAIL(TL_ERR_CANCELLED, "the update of '%s' was interrupted", model->name);
    }
    context_unlock(context);
    return status;
}

tl_status tl_model_end_update(tl_model *model, int is_complete)
{
    REQUIRE(model);
    tl_status status = lifetime_enter(&model->lifetime, "model");
    if (status)
        return status;
    if (model->state == MODEL_WRITING) {
        model->version++;
        model->is_torn = !is_complete;
        become_ready(model);
    } else {
        status = FAIL(TL_ERR_INVALID, "no update of '%s' has begun", model->name);
    }
    context_unlock(model->lifetime.context);
    return status;
}

tl_status tl_model_describe(tl_model *model, tl_model_info *result, size_t result_size)
{
    REQUIRE(model && result);
    tl_status status = context_enter_any(model->lifetime.context);
    if (status)
        return status;
    tl_model_info info = {model->version, HASH_COUNT(model->pins), model->callee.key};
    context_unlock(model->lifetime.context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

tl_status tl_model_close(tl_model *model)
{
    return model ? lifetime_close(&model->lifetime) : TL_OK;
}

void tl_model_release(tl_model *model)
{
    if (model)
        lifetime_release(&model->lifetime);
}
