/* For every N, fails the Nth allocation or system call of a flow. It must give an error or the
 * right bytes, its agents must work afterwards, and nothing may be left. AddressSanitizer finds the
 * leaks of memory. */
#include "injection/flows.h"
#include "injection/inject.h"
#include "platform/error.h"

#include <glob.h>
#include <unistd.h>

static const struct scenario {
    const char *name;
    flow_fn *flow;
    struct world world;
} scenarios[] = {
    {"shm", transfers_flow, {"shm"}},
    {"shm_mapped", transfers_flow, {"shm", .shares = true}},
    {"tcp", transfers_flow, {"tcp"}},
    {"tls", transfers_flow, {"tcp", .encrypts = true}},
    {"leases", leases_flow, {"shm", .shares = true}},
    {"listener", listener_flow, {"tcp"}},
    {"files", files_flow, {"shm"}},
    {"weights", weights_flow, {"shm"}},
    {"experts_shm", experts_flow, {"shm"}},
    {"experts_tcp", experts_flow, {"tcp"}},
};

static const struct scenario *scenario;
static char folder[] = "/dev/shm/towline-injection-XXXXXX"; /* where syncing takes no time */

static size_t count_paths(const char *pattern)
{
    glob_t found;
    size_t count = glob(pattern, GLOB_PERIOD | GLOB_NOSORT, NULL, &found) ? 0 : found.gl_pathc;
    globfree(&found);
    return count;
}

static size_t count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps);
    size_t count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:towline") != NULL;
    fclose(maps);
    return count;
}

static const char *run_with_failure(enum injected kind, long number)
{
    struct world world = scenario->world;
    world.folder = folder;
    world.near.name = "near";
    world.far.name = "far";
    error_set("%s", "");
    inject_at(kind, number);
    tl_status status = scenario->flow(&world);
    const char *call = inject_stop();
    if (status && (!call || !*tl_last_error()))
        fail_at(HERE, "with failure %ld, in %s: %s", number, call, tl_status_name(status));
    /* A failure on another thread may have ended a link just now, which takes a transfer with it.
     */
    if (call && scenario->flow(&world) && scenario->flow(&world))
        fail_at(HERE, "after failure %ld, in %s: %s", number, call, tl_last_error());
    world_close(&world);
    return call;
}

static void fail_each(enum injected kind)
{
    run_with_failure(kind, 0);
    size_t descriptors = count_paths("/proc/self/fd/*");
    long number = 1;
    for (const char *call; (call = run_with_failure(kind, number)); number++) {
        if (count_paths("/proc/self/fd/*") != descriptors || count_shared_mappings())
            fail_at(HERE, "failure %ld, in %s, leaks a descriptor or a mapping", number, call);
    }
    require(number > 10);
    printf("%ld calls were failed in turn\n", number - 1);
}

TEST(each_allocation_fails_in_turn)
{
    fail_each(ALLOCATIONS);
}

TEST(each_system_call_fails_in_turn)
{
    fail_each(SYSTEM_CALLS);
}

static int remove_folder(void **state)
{
    (void)state;
    char path[64];
    snprintf(path, sizeof path, "%s/file", folder);
    unlink(path);
    return rmdir(folder); /* which fails if a draft was left */
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < COUNT_OF(scenarios); i++) {
        if (argc >= 2 && !strcmp(argv[1], scenarios[i].name))
            scenario = &scenarios[i];
    }
    if (!scenario || !mkdtemp(folder)) {
        fprintf(stderr, "usage: %s SCENARIO [PATTERN OF TESTS]\n", argv[0]);
        return 2;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_fails_in_turn),
        cmocka_unit_test(each_system_call_fails_in_turn),
    };
    cmocka_set_test_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL) || remove_folder(NULL);
}
