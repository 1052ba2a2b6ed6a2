/* What a real ROCm can show without a GPU. tools/check-kernels runs it, with the path of
 * libamdhip64 and the architectures to compile for. */
#include "memory/device/kernels.h"
#include "memory/hip/compile.h"
#include "support/check.h"

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#define ROCM 6

static void *library;
static char **architectures;

TEST(every_call_is_there_and_the_lack_of_a_gpu_is_named)
{
    if (access("/dev/kfd", F_OK) == 0)
        skip_because("this machine has an AMD GPU");
    tl_gpu_info info;
    setenv("TOWLINE_GPU_RUNTIME", "hip", 1);
    assert_fails(tl_gpu_describe(&info, sizeof info), TL_ERR_UNSUPPORTED, "sees no GPU");
}

static void check_program(const struct embedded_file *sources, const char *architecture,
                          const char *first_kernel, const char *last_kernel)
{
    char *code;
    assert_ok(hip_compile(library, ROCM, sources, architecture, &code));
    Elf64_Ehdr header;
    memcpy(&header, code, sizeof header);
    assert_int_equal(header.e_machine, EM_AMDGPU);
    const char *const wanted[] = {architecture, first_kernel, last_kernel};
    for (size_t i = 0; i < COUNT_OF(wanted); i++)
        require(memmem(code, header.e_shoff, wanted[i], strlen(wanted[i])));
    /* A kernel with scratch memory has spilled. The metadata is MessagePack. */
    const char spills[] = ".private_segment_fixed_size";
    const char *end = code + header.e_shoff;
    for (const char *at = code; (at = memmem(at, (size_t)(end - at), spills, strlen(spills)));)
        assert_int_equal(*(at += strlen(spills)), 0);
    free(code);
}

TEST(the_embedded_sources_compile_to_their_kernels)
{
    for (char **architecture = architectures; *architecture; architecture++) {
        check_program(kernel_sources, *architecture, GATHER_KERNEL ".kd", ADD_KERNEL ".kd");
        check_program(ep_kernel_sources, *architecture, "towline_ep_set_state.kd",
                      "towline_ep_sum.kd");
    }
}

int main(int argc, char **argv)
{
    if (argc < 3 || !(library = dlopen(argv[1], RTLD_NOW))) {
        fprintf(stderr, "usage: %s LIBAMDHIP64 ARCHITECTURE...\n%s\n", argv[0], dlerror() ?: "");
        return 2;
    }
    architectures = argv + 2;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_call_is_there_and_the_lack_of_a_gpu_is_named),
        cmocka_unit_test(the_embedded_sources_compile_to_their_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
