#include "memory/hip/compile.h"

#include "memory/hip/calls.h"
#include "platform/error.h"
#include "platform/libraries.h"
#include "platform/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_HEADERS 32 /* cmake/Kernels.cmake checks it */

static tl_status open_compiler(void *hip_library, int major, struct hiprtc_calls *hiprtc)
{
    const char *path = library_path(hip_library), *slash = strrchr(path, '/');
    int folder = slash ? (int)(slash + 1 - path) : 0;
    char numbered[PATH_MAX], plain[PATH_MAX];
    snprintf(numbered, sizeof numbered, "%.*slibhiprtc.so.%d", folder, path, major);
    snprintf(plain, sizeof plain, "%.*slibhiprtc.so", folder, path);
    const char *problem, *const names[] = {numbered, plain, numbered + folder, NULL};
    void *library = library_load(names, &problem) ?: library_loaded("libhiprtc");
    if (!library)
        return FAIL(TL_ERR_UNSUPPORTED, "the kernels need ROCm's hiprtc library (%s)", problem);
#define BIND(name, symbol, ...)                         \
    if (!library_bind(library, #symbol, &hiprtc->name)) \
        return FAIL(TL_ERR_UNSUPPORTED, "%s lacks " #symbol, library_path(library));
    HIPRTC_CALLS(BIND)
    return TL_OK;
}

static tl_status complain(const struct hiprtc_calls *hiprtc, void *program, int result)
{
    size_t size = 0;
    char *log = hiprtc->get_log_size(program, &size) ? NULL : calloc(size + 1, 1);
    if (log && size)
        hiprtc->get_log(program, log);
    const char *start = log ? strstr(log, "error") ?: log : "";
    error_set("hiprtc could not compile the kernels (%d): %.300s", result, start);
    free(log);
    return TL_ERR_UNSUPPORTED;
}

static tl_status build(const struct hiprtc_calls *hiprtc, void *program, const char *architecture,
                       char **code)
{
    /* Given no target, hiprtc asks the runtime for the current device's, features included. */
    char target[64];
    snprintf(target, sizeof target, "--offload-arch=%s", architecture ?: "");
    const char *options[] = {"-O3", "-std=c++17", target};
    size_t size = 0;
    int result = hiprtc->compile(program, (int)COUNT_OF(options) - !architecture, options);
    if (result || (result = hiprtc->get_code_size(program, &size)))
        return complain(hiprtc, program, result);
    if (!(*code = malloc(size + 1)))
        return FAIL_NO_MEMORY("the kernels' code");
    if ((result = hiprtc->get_code(program, *code))) {
        free(*code);
        return complain(hiprtc, program, result);
    }
    return TL_OK;
}

tl_status hip_compile(void *hip_library, int major, const struct embedded_file *sources,
                      const char *architecture, char **code)
{
    struct hiprtc_calls hiprtc;
    tl_status status = open_compiler(hip_library, major, &hiprtc);
    if (status)
        return status;
    const char *headers[MOST_HEADERS], *names[MOST_HEADERS];
    int count = 0;
    for (const struct embedded_file *file = sources + 1; file->name; file++) {
        headers[count] = (const char *)file->bytes;
        names[count++] = file->name;
    }
    void *program;
    int result =
        hiprtc.create(&program, (const char *)sources->bytes, "kernels.cu", count, headers, names);
    if (result)
        return FAIL(TL_ERR_UNSUPPORTED, "hiprtcCreateProgram failed with error %d", result);
    status = build(&hiprtc, program, architecture, code);
    hiprtc.destroy(&program);
    return status;
}
