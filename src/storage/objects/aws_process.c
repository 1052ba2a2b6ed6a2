/* Runs a credential_process for aws-c-auth's provider.
 *
 * The aws_run_command functions here take the place of aws-c-common's. Those use popen(), whose
 * child would inherit this thread's blocked signals and could never be ended, and whose pipe a
 * forked child would keep.
 */
#include "aws_chain.h"
#include "aws_library.h"
#include "aws_transport.h"
#include "platform/fd.h"

#include <aws/common/process.h>
#include <aws/common/string.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_OUTPUT (64 * KIB)
#define MAX_MINUTES 5 /* the process may wait for someone to log in */

/* The provider passes no context to aws_run_command(), but calls it on the fetch's thread. */
static _Thread_local struct {
    tl_job *job;
    tl_status status;
    char failure[128];
} run;

static tl_status spawn(const char *command, pid_t *child, int *output)
{
    int ends[2] = {-1, -1};
    fd_delay_forks();
    int error = !pipe2(ends, O_CLOEXEC) && fd_adopt(ends[0]) && fd_adopt(ends[1]) ? 0 : errno;
    fd_allow_forks();
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    char *arguments[] = {"sh", "-c", (char *)command, NULL};
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO)
                    ?: posix_spawn(child, "/bin/sh", &actions, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    fd_close(&ends[1]);
    *output = ends[0];
    errno = error;
    return error ? FAIL(TL_ERR_SYSTEM, "could not be started: %m") : TL_OK;
}

/* Closes `output` at its end. */
static void read_some(int *output, struct string *text)
{
    char buffer[4 * KIB];
    struct pollfd state = {*output, POLLIN};
    int64_t pause = *output >= 0 ? CANCEL_CHECK_INTERVAL : MILLISECOND;
    if (poll(&state, 1, (int)(pause / MILLISECOND)) <= 0)
        return;
    ssize_t size = read(*output, buffer, sizeof buffer);
    if (size > 0 && text->length < MAX_OUTPUT)
        string_add(text, "%.*s", (int)size, buffer);
    else
        fd_close(output);
    explicit_bzero(buffer, sizeof buffer);
}

static tl_status await_exit(pid_t child, int *output, struct string *text)
{
    int64_t deadline = clock_now() + 60 * SECOND * MAX_MINUTES;
    int state = 0; /* stays 0 if the program ignores SIGCHLD, or reaps every child itself */
    for (;; read_some(output, text)) {
        bool gives_up = run.job->is_cancelled(run.job) || clock_now() >= deadline;
        bool has_ended = (gives_up || *output < 0) && waitpid(child, &state, WNOHANG);
        if (has_ended && WIFSIGNALED(state))
            return FAIL(TL_ERR_DENIED, "died of signal %d", WTERMSIG(state));
        if (has_ended)
            return state ? FAIL(TL_ERR_DENIED, "exited with status %d", WEXITSTATUS(state)) : TL_OK;
        if (gives_up) {
            kill(child, SIGKILL);
            waitpid(child, NULL, 0);
            return FAIL(TL_ERR_UNREACHABLE, "did not end in %d minutes", MAX_MINUTES);
        }
    }
}

int aws_run_command(struct aws_allocator *allocator, struct aws_run_command_options *options,
                    struct aws_run_command_result *result)
{
    pid_t child = -1;
    int output = -1;
    struct string text = {0};
    run.status = spawn(options->command, &child, &output) ?: await_exit(child, &output, &text);
    if (run.status)
        snprintf(run.failure, sizeof run.failure, "%s", tl_last_error());
    else if (text.length)
        result->std_out = aws_string_new_from_c_str(allocator, text.data);
    fd_close(&output);
    string_free(&text);
    return AWS_OP_SUCCESS;
}

int aws_run_command_result_init(struct aws_allocator *allocator,
                                struct aws_run_command_result *result)
{
    *result = (struct aws_run_command_result){0};
    return AWS_OP_SUCCESS;
}

void aws_run_command_result_cleanup(struct aws_run_command_result *result)
{
    aws_string_destroy_secure(result->std_out);
}

tl_status aws_process_fetch(const struct aws_chain *chain, struct fetch *fetch,
                            struct credential **credential)
{
    struct aws_credentials_provider_process_options options = {
        .profile_to_use = cursor_of(chain->profile),
        .config_profile_collection_cached = chain->profiles};
    struct aws_transport transport;
    TRY(aws_transport_open(&transport, fetch, NULL, NULL));
    run.job = &fetch->job;
    run.status = TL_OK;
    tl_status status = aws_transport_run(
        &transport, aws_credentials_provider_new_process(aws_default_allocator(), &options),
        credential);
    aws_transport_close(&transport);
    if (!status)
        return TL_OK;
    return FAIL(run.status ?: TL_ERR_DENIED,
                "the credential_process of the profile '%s' %s; run it in a shell to see why",
                chain->profile, run.status ? run.failure : "printed no credentials");
}
