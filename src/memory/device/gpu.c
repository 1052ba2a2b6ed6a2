/* Preparing a GPU, making it current, and turning the driver's results into errors. */
#include "memory/device/kernels.h"
#include "memory/device/runtime.h"

#include <ctype.h>

static _Thread_local int outer_capture_mode;

int driver_result(int result)
{
    if (result && driver.runtime->forget_error)
        driver.runtime->forget_error();
    return result;
}

tl_status driver_status(int result, const char *call)
{
    if (!driver_result(result))
        return TL_OK;
    const char *name = NULL;
    if (DRIVER_QUIETLY(name_error, result, &name) || !name)
        name = "an unknown error";
    error_set("%s failed with %s (%d)", call, name, result);
    if (result == RESULT_NOT_SUPPORTED || result == RESULT_NO_PEER_ACCESS)
        return TL_ERR_UNSUPPORTED;
    return result == RESULT_OUT_OF_MEMORY ? TL_ERR_NO_MEMORY : TL_ERR_SYSTEM;
}

tl_status runtime_relax(void)
{
    outer_capture_mode = CAPTURE_RELAXED;
    return DRIVER(exchange_capture_mode, &outer_capture_mode);
}

void runtime_unrelax(void)
{
    DRIVER_QUIETLY(exchange_capture_mode, &outer_capture_mode);
}

static tl_status enter(struct gpu *gpu)
{
    tl_status status = runtime_relax();
    if (!status && (status = driver.runtime->enter(gpu)))
        runtime_unrelax();
    return status;
}

tl_status gpu_leave(tl_status status)
{
    driver.runtime->leave();
    runtime_unrelax();
    return status;
}

/* Finding a kernel also loads it. Left to the first launch, that could wait behind other work. */
tl_status gpu_find_kernels(struct gpu *gpu, void *module, bool has_gather)
{
    tl_status status = DRIVER(find_kernel, &gpu->add, module, ADD_KERNEL);
    if (!status && has_gather)
        status = DRIVER(find_kernel, &gpu->gather, module, GATHER_KERNEL);
    if (status)
        gpu->add = gpu->gather = NULL;
    return status;
}

static tl_status prepare(struct gpu *gpu)
{
    tl_status status = DRIVER(get_device, &gpu->device, gpu->number)
                           ?: DRIVER(get_attribute, &gpu->multiprocessors,
                                     driver.runtime->multiprocessor_attribute, gpu->device);
    if (status || (status = enter(gpu) ?: gpu_leave(driver.runtime->load_kernels(gpu))))
        return FAIL(status, "cannot use GPU %d: %s", gpu->number, tl_last_error());
    gpu->is_ready = true;
    return TL_OK;
}

tl_status device_check_number(int number)
{
    tl_status status = runtime_open();
    if (!status && (number < 0 || number >= driver.count))
        return FAIL(TL_ERR_INVALID, "there is no GPU %d: %s shows this process %d, numbered from 0",
                    number, driver.runtime->title, driver.count);
    return status;
}

tl_status device_prepare(int number)
{
    tl_status status = device_check_number(number);
    if (status)
        return status;
    struct gpu *gpu = &driver.gpus[number];
    if (gpu->is_ready)
        return TL_OK;
    pthread_mutex_lock(&gpu->preparing);
    status = gpu->is_ready ? TL_OK : prepare(gpu);
    pthread_mutex_unlock(&gpu->preparing);
    return status;
}

tl_status gpu_enter(int number)
{
    return device_prepare(number) ?: enter(&driver.gpus[number]);
}

tl_status device_bus_id(int gpu, char id[DEVICE_BUS_ID_SIZE])
{
    tl_status status =
        device_prepare(gpu) ?: DRIVER(get_bus_id, id, DEVICE_BUS_ID_SIZE, driver.gpus[gpu].device);
    for (char *next = id; !status && *next; next++)
        *next = (char)tolower(*next);
    return status;
}

tl_status device_run_on(int gpu, tl_status (*work)(void *argument), void *argument)
{
    return ON_GPU(gpu, work(argument));
}
