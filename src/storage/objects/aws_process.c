/* Runs a credential_process for aws-c-auth's provider.
 *
 * The aws_run_command functions here take the place of aws-c-common's. Those use popen(), whose
 * child would inherit this thread's blocked signals and could never be ended, and whose pipe a
 * forked child would keep.
 */
#include "aws_chain.h"
#include "aws_library.h"
#include "aws_syntax.h"
#include "aws_transport.h"
#include "platform/fd.h"

#include <aws/common/process.h>
#include <aws/common/string.h>
#include <aws/common/uri.h>
#include <aws/sdkutils/aws_profile.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOT_FOUND_STATUS 127 /* the shell's */
#define MAX_OUTPUT (64 * KIB)
#define MAX_MINUTES 5 /* the process may wait for someone to log in */

/* The provider passes no context to aws_run_command(), but calls it on the fetch's thread. */
static _Thread_local struct {
    const char *command;
    tl_job *job;
    tl_status status;
    char failure[128];
} run;

/* Whether an unquoted & or ; is inside a word, as in a URL. A shell would end the command there,
 * and Python's SDK, which uses none, would not. */
static bool cuts_a_word(const char *command)
{
    char quote = '\0';
    for (const char *at = command; *at && at[1]; at++) {
        if (*at == '\\' && quote != '\'')
            at++;
        else if (quote ? *at == quote : *at == '"' || *at == '\'')
            quote = (char)(quote ? '\0' : *at);
        else if (!quote && at > command && strchr("&;", *at) && !strchr(" &<>", at[-1]) &&
                 !strchr(" &>", at[1]))
            return true;
    }
    return false;
}

tl_status aws_process_prepare(struct aws_chain *chain, const struct aws_profiles *profiles)
{
    char *encoded = NULL;
    TRY(aws_profile_get(profiles, chain->profile, COMMAND_KEY, &encoded));
    struct aws_byte_buf decoded;
    struct aws_byte_cursor cursor = cursor_of(encoded);
    aws_byte_buf_init(&decoded, aws_default_allocator(), cursor.len + 1);
    aws_byte_buf_append_decoding_uri(&decoded, &cursor);
    aws_byte_buf_write_u8(&decoded, 0);
    const char *command = (const char *)decoded.buffer;
    /* A lone program takes the shell's place, so that killing the child ends that program. */
    bool is_lone = !strpbrk(command, "|&;(") && command[strcspn(command, "= ")] != '=';
    string_add(&chain->command, "%s%s", is_lone ? "exec " : "", command);
    aws_byte_buf_clean_up_secure(&decoded);
    text_wipe(encoded);
    if (cuts_a_word(string_text(&chain->command)))
        return FAIL(TL_ERR_INVALID,
                    "the credential_process of the profile '%s' has & or ; inside an argument, "
                    "where a shell would cut it; put that argument in quotes",
                    chain->profile);
    return chain->command.is_broken ? FAIL_NO_MEMORY("a command") : TL_OK;
}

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
                    ?: posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0)
                    ?: posix_spawn(child, "/bin/sh", &actions, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    fd_close(&ends[1]);
    *output = ends[0];
    errno = error;
    return error ? FAIL(TL_ERR_SYSTEM, "could not be started: %m") : TL_OK;
}

/* Closes `output` at its end. False if nothing came within the pause. */
static bool read_some(int *output, struct string *text, int64_t pause)
{
    char buffer[4 * KIB];
    struct pollfd state = {*output, POLLIN};
    if (poll(&state, 1, (int)(pause / MILLISECOND)) <= 0)
        return false;
    ssize_t size = read(*output, buffer, sizeof buffer);
    if (size > 0 && text->length < MAX_OUTPUT)
        string_add(text, "%.*s", (int)size, buffer);
    else
        fd_close(output);
    explicit_bzero(buffer, sizeof buffer);
    return true;
}

static tl_status await_exit(pid_t child, int *output, struct string *text)
{
    int64_t deadline = clock_now() + 60 * SECOND * MAX_MINUTES;
    int state = 0; /* stays 0 if the program ignores SIGCHLD, or reaps every child itself */
    /* The pipe may outlive the child, in a daemon that it has started. */
    while (!waitpid(child, &state, WNOHANG)) {
        if (run.job->is_cancelled(run.job) || clock_now() >= deadline) {
            kill(child, SIGKILL);
            waitpid(child, NULL, 0);
            return FAIL(TL_ERR_UNREACHABLE, "did not end in %d minutes", MAX_MINUTES);
        }
        read_some(output, text, *output >= 0 ? CANCEL_CHECK_INTERVAL : MILLISECOND);
    }
    while (read_some(output, text, 0))
        continue;
    if (WIFSIGNALED(state))
        return FAIL(TL_ERR_DENIED, "died of signal %d", WTERMSIG(state));
    if (WEXITSTATUS(state) == NOT_FOUND_STATUS)
        return FAIL(TL_ERR_DENIED, "names a program that was not found");
    return state ? FAIL(TL_ERR_DENIED, "exited with status %d", WEXITSTATUS(state)) : TL_OK;
}

int aws_run_command(struct aws_allocator *allocator, struct aws_run_command_options *options,
                    struct aws_run_command_result *result)
{
    pid_t child = -1;
    int output = -1;
    struct string text = {0};
    run.status = spawn(run.command, &child, &output) ?: await_exit(child, &output, &text);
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
    struct aws_transport transport;
    TRY(aws_transport_open(&transport, fetch, NULL, NULL));
    struct aws_byte_buf any_command =
        aws_byte_buf_from_c_str("[default]\n" COMMAND_KEY " = unused");
    struct aws_credentials_provider_process_options options = {
        .profile_to_use = cursor_of("default"),
        .config_profile_collection_cached = aws_profile_collection_new_from_buffer(
            aws_default_allocator(), &any_command, AWS_PST_CONFIG)};
    run.command = chain->command.data;
    run.job = &fetch->job;
    run.status = TL_OK;
    tl_status status = aws_transport_run(
        &transport, aws_credentials_provider_new_process(aws_default_allocator(), &options),
        credential);
    aws_profile_collection_release(options.config_profile_collection_cached);
    aws_transport_close(&transport);
    if (!status)
        return TL_OK;
    return FAIL(run.status ?: TL_ERR_DENIED,
                "the credential_process of the profile '%s' %s; run it in a shell to see why",
                chain->profile, run.status ? run.failure : "printed no credentials");
}
