/* libhiprtc. It compiles nothing, but insists on being given the kernels and their own headers. */
#include "memory/device/kernels.h"
#include "memory/hip/calls.h"
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COMPILATION_FAILED 6

struct program {
    bool is_whole;
    char log[64], code[64];
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define DECLARE(name, symbol, parameters) \
    __attribute__((visibility("default"))) int symbol parameters;
HIPRTC_CALLS(DECLARE)

int hiprtcCreateProgram(void **handle, const char *source, const char *name, int header_count,
                        const char **headers, const char **header_names)
{
    struct program *program = *handle = model_allocate(sizeof *program);
    program->is_whole = name && ((strstr(source, GATHER_KERNEL) && strstr(source, ADD_KERNEL)) ||
                                 strstr(source, "towline_ep_"));
    for (const char *next = source; (next = strstr(next, "#include "));) {
        next += strlen("#include <");
        bool is_given = false;
        for (int i = 0; i < header_count; i++)
            is_given |= *headers[i] && !strncmp(next, header_names[i], strlen(header_names[i]));
        program->is_whole &= is_given;
    }
    return 0;
}

int hiprtcCompileProgram(void *handle, int option_count, const char **options)
{
    struct program *program = handle;
    bool fails = !program->is_whole || model_has_fault(STANDIN_HIDE_KERNELS);
    for (int i = 0; i < option_count; i++)
        fails |= options[i][0] != '-' || strstr(options[i], "offload-arch");
    if (fails)
        snprintf(program->log, sizeof program->log, "kernels.cu:1:1: error: unknown target");
    else
        snprintf(program->code, sizeof program->code, "code for GPU %d", model_current_gpu());
    return fails ? COMPILATION_FAILED : 0;
}

int hiprtcGetProgramLogSize(void *program, size_t *size)
{
    *size = strlen(((struct program *)program)->log);
    return 0;
}

/* Like the real one, it writes no zero at the end. */
int hiprtcGetProgramLog(void *handle, char *log)
{
    for (const char *next = ((struct program *)handle)->log; *next;)
        *log++ = *next++;
    return 0;
}

int hiprtcGetCodeSize(void *program, size_t *size)
{
    *size = sizeof((struct program *)program)->code;
    return 0;
}

int hiprtcGetCode(void *handle, char *code)
{
    const struct program *program = handle;
    memcpy(code, program->code, sizeof program->code);
    return 0;
}

int hiprtcDestroyProgram(void **program)
{
    free(*program);
    return 0;
}
