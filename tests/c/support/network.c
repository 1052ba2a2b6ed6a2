#include "support/network.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

bool succeeds(const char *const *command)
{
    pid_t pid;
    int status;
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    posix_spawn_file_actions_addopen(&quiet, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    int error = posix_spawnp(&pid, command[0], &quiet, NULL, (char *const *)command, environ);
    posix_spawn_file_actions_destroy(&quiet);
    return !error && waitpid(pid, &status, 0) == pid && status == 0;
}

void enter_new_network(void)
{
    if (!succeeds(COMMAND("unshare", "--net", "true")) || unshare(CLONE_NEWNET))
        skip_because("this machine forbids network namespaces, or lacks unshare(1)");
    if (!succeeds(COMMAND("ip", "link", "set", "lo", "up")))
        skip_because("ip(8) is not installed");
}

static void run_line(struct node *node, void *line)
{
    (void)node;
    if (!succeeds(COMMAND("sh", "-c", line)))
        fail_at(HERE, "`%s` failed", (char *)line);
}

void run_in(struct child *child, const char *format, ...)
{
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (child)
        CALL(child, run_line, &line);
    else
        run_line(NULL, line);
}

void spawn_in_own_network(struct child *child)
{
    child_spawn(child, COMMAND("unshare", "--net"));
    run_in(child, "ip link set lo up");
}

void add_veth(struct child *child, const char *name, const char *our_address,
              const char *their_address)
{
    char pid[16];
    snprintf(pid, sizeof pid, "%d", child->pid);
    if (!succeeds(
            COMMAND("ip", "link", "add", name, "type", "veth", "peer", "name", name, "netns", pid)))
        skip_because("this kernel has no veth devices");
    run_in(NULL, "ip address add %s dev %s && ip link set %s up", our_address, name, name);
    run_in(child, "ip address add %s dev %s && ip link set %s up", their_address, name, name);
}
