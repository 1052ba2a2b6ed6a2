/* Which runtime this process uses, and why. */
#include "memory/device/runtime.h"
#include "platform/libraries.h"
#include "platform/system.h"
#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SETTING "TOWLINE_GPU_RUNTIME"

enum runtime_state { ABSENT, LOADED, STARTED };

struct candidate {
    const struct runtime *runtime;
    enum runtime_state state;
    void *library, *evidence;
};

struct driver driver;

static pthread_once_t handler_installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t choosing = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_open;
static const char *_Atomic disabled_reason;
static char why_chosen[2 * REASON_SIZE];

void runtime_retire(const char *reason)
{
    disabled_reason = reason;
}

/* A driver's threads and locks do not survive a fork. */
static void retire_in_child(void)
{
    if (is_open || pthread_mutex_trylock(&choosing))
        runtime_retire("this process was forked from one that had started it; start workers with "
                       "'spawn' or 'forkserver', or fork before the first use of a GPU");
    else
        pthread_mutex_unlock(&choosing);
}

static void install_handler(void)
{
    pthread_atfork(NULL, NULL, retire_in_child);
}

static struct candidate consider(const struct runtime *runtime)
{
    struct candidate candidate = {runtime, .library = library_loaded(runtime->library)};
    candidate.evidence = candidate.library;
    if (!candidate.library && runtime->companion)
        candidate.evidence = library_loaded(runtime->companion);
    if (candidate.evidence)
        candidate.state =
            candidate.library && runtime->is_started(candidate.library) ? STARTED : LOADED;
    return candidate;
}

/* Much software loads libcuda only to look for it, so HIP wins where both are loaded. */
static void rank(struct candidate candidates[2])
{
    struct candidate cuda = consider(&cuda_runtime), hip = consider(&hip_runtime);
    bool hip_leads = hip.state != ABSENT && hip.state >= cuda.state;
    candidates[0] = hip_leads ? hip : cuda;
    candidates[1] = hip_leads ? cuda : hip;
}

static tl_status read_setting(const struct runtime **forced)
{
    char *value = text_trimmed(getenv(SETTING));
    if (!value)
        return FAIL_NO_MEMORY(SETTING);
    *forced = !strcasecmp(value, cuda_runtime.name)  ? &cuda_runtime
              : !strcasecmp(value, hip_runtime.name) ? &hip_runtime
                                                     : NULL;
    tl_status status = TL_OK;
    if (*value && !*forced)
        status = FAIL(TL_ERR_INVALID, SETTING " is '%s'; make it cuda or hip, or unset it", value);
    free(value);
    return status;
}

static tl_status start(const struct candidate *candidate)
{
    driver = (struct driver){.runtime = candidate->runtime};
    tl_status status = candidate->runtime->open(candidate->library);
    if (status)
        return status;
    int result = DRIVER_QUIETLY(init, 0);
    if (result && result != RESULT_NO_DEVICE) {
        driver_status(result, driver.names.init);
        return FAIL(TL_ERR_UNSUPPORTED, "%s%s", tl_last_error(),
                    result == RESULT_NOT_INITIALIZED
                        ? ", as it does in a process forked from one that used a GPU"
                        : "");
    }
    if (result || DRIVER_QUIETLY(count_gpus, &driver.count) || driver.count < 1)
        return FAIL(TL_ERR_UNSUPPORTED, "its library loads, but sees no GPU");
    if ((status = system_random(&driver.process, sizeof driver.process)))
        return status;
    if (!(driver.gpus = calloc((size_t)driver.count, sizeof *driver.gpus)))
        return FAIL_NO_MEMORY("the list of GPUs");
    for (int number = 0; number < driver.count; number++) {
        driver.gpus[number].number = number;
        pthread_mutex_init(&driver.gpus[number].preparing, NULL);
    }
    return TL_OK;
}

static void explain_choice(const struct candidate *chosen, bool is_forced)
{
    text_append(why_chosen, sizeof why_chosen, "%s, because ", chosen->runtime->title);
    if (is_forced)
        text_append(why_chosen, sizeof why_chosen, SETTING " says so");
    else if (chosen->evidence)
        text_append(why_chosen, sizeof why_chosen, "the process had already loaded %s",
                    library_path(chosen->evidence));
    else
        text_append(why_chosen, sizeof why_chosen, "it is the first runtime that has GPUs here");
}

static tl_status choose(void)
{
    const struct runtime *forced;
    tl_status status = read_setting(&forced);
    if (status)
        return status;
    struct candidate candidates[2];
    rank(candidates);
    char problems[TL_MAX_MESSAGE] = "";
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        if (forced && candidates[i].runtime != forced)
            continue;
        if (start(&candidates[i]) == TL_OK) {
            explain_choice(&candidates[i], forced != NULL);
            is_open = true;
            return TL_OK;
        }
        text_append(problems, sizeof problems, " %s: %s.", candidates[i].runtime->title,
                    tl_last_error());
    }
    return FAIL(TL_ERR_UNSUPPORTED, "no GPU runtime is usable%s.%s",
                forced ? " under " SETTING : "", problems);
}

tl_status runtime_open(void)
{
    const char *reason = disabled_reason;
    if (reason)
        return FAIL(TL_ERR_UNSUPPORTED, "the GPU runtime cannot be used: %s", reason);
    if (is_open)
        return TL_OK;
    pthread_once(&handler_installed, install_handler);
    pthread_mutex_lock(&choosing);
    tl_status status = is_open ? TL_OK : choose();
    pthread_mutex_unlock(&choosing);
    return status;
}

bool runtime_is_open(void)
{
    return is_open && !disabled_reason;
}

bool runtime_open_if_started(void)
{
    if (disabled_reason || is_open)
        return !disabled_reason;
    struct candidate candidates[2];
    rank(candidates);
    return candidates[0].state == STARTED && runtime_open() == TL_OK;
}

/* The prepared GPU with the worst copy path. Others are skipped: preparing one makes a context. */
static const struct gpu *slowest_ready_gpu(void)
{
    const struct gpu *found = NULL;
    for (const struct gpu *gpu = driver.gpus; gpu < driver.gpus + driver.count; gpu++) {
        if (gpu->is_ready && (!found || (found->gather && !gpu->gather)))
            found = gpu;
    }
    return found;
}

tl_status tl_gpu_describe(tl_gpu_info *result, size_t result_size)
{
    if (!result)
        return FAIL(TL_ERR_INVALID, "tl_gpu_describe needs somewhere to put its answer");
    tl_status status = runtime_open();
    if (status)
        return status;
    tl_gpu_info info = {driver.runtime->name, driver.major, driver.minor, driver.count, ""};
    text_append(info.explanation, sizeof info.explanation, "%s; ", why_chosen);
    driver.runtime->explain_copies(slowest_ready_gpu(), info.explanation, sizeof info.explanation);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
