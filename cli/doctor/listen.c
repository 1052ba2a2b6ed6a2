/* `towline doctor --listen`: an agent with this environment's ports, for another doctor to test. */
#include "doctor/doctor.h"
#include "runner/pool.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static tl_status offer_scratch(tl_agent *agent, char *bytes)
{
    if (!bytes)
        return FAIL_NO_MEMORY("the doctor's region");
    pool_generate(&(struct pool){SCRATCH_SIZE, SCRATCH_SEED}, 0, bytes, SCRATCH_SIZE);
    return tl_register(agent, bytes, SCRATCH_SIZE, 0, SCRATCH_NAME, &(tl_region_id){0});
}

static void start_listening(struct doctor *doctor, tl_agent *agent, const char *address,
                            char *scratch)
{
    char text[TL_MAX_MESSAGE + 1], host[HOST_NAME_MAX + 1] = "";
    uint16_t port;
    snprintf(text, sizeof text, "%s%s", address[strspn(address, "0123456789-")] ? "" : ":",
             address);
    if (offer_scratch(agent, scratch) || tl_agent_listen(agent, text, &port)) {
        add_finding(doctor, "listener", FAILED, "%s", tl_last_error());
        return;
    }
    if (!doctor->options.secret.key)
        add_finding(
            doctor, "secret", WARNING,
            "no other host or container is let in without TOWLINE_SECRET; give both doctors "
            "the same one, from `openssl rand -hex 32`");
    gethostname(host, sizeof host - 1);
    add_finding(
        doctor, "listener", OK,
        "on port %u; run `towline doctor --peer %s:%u` at the other end, and then interrupt this",
        port, host, port);
}

int serve_doctors(struct doctor *doctor, const char *address)
{
    bool is_displaced;
    char *scratch = malloc(SCRATCH_SIZE);
    tl_agent *agent = start_at_port(doctor, &is_displaced);
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    if (agent) {
        sigprocmask(SIG_BLOCK, &endings, NULL);
        start_listening(doctor, agent, address, scratch);
    }
    int status = finish_report(doctor, false);
    if (status == EXIT_SUCCESS)
        sigwait(&endings, &(int){0});
    tl_agent_release(agent);
    free(scratch);
    return status;
}
