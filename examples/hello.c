/* A child process pulls three scattered blocks out of its parent's memory.
 *
 *     cc examples/hello.c -ltowline -o hello && ./hello
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <towline/towline.h>
#include <unistd.h>

#define BLOCK 16
#define TEN_SECONDS 10000000000

static void check(tl_status status)
{
    if (status != TL_OK) {
        fprintf(stderr, "%s\n", status == TL_PENDING ? "timed out" : tl_last_error());
        exit(1);
    }
}

static void own(int to_reader)
{
    char words[][BLOCK] = {"the", "unused", "hello", "other", "from"};
    tl_agent *agent;
    tl_region_id region;
    check(tl_agent_create("owner", NULL, 0, &agent));
    check(tl_register(agent, words, sizeof words, TL_REGION_READ_ONLY, "words", &region));

    void *metadata;
    size_t size;
    check(tl_metadata_export(agent, &metadata, &size));
    if (write(to_reader, metadata, size) < 0)
        exit(1);
    free(metadata);

    /* The read needs nothing from this thread. The notification says that it is over. */
    tl_notification *done;
    size_t count;
    check(tl_notification_take(agent, TEN_SECONDS, &done, 1, &count));
    tl_notification_release(done);
    tl_agent_release(agent);
}

static void pull(int from_owner)
{
    char metadata[4096], words[3][BLOCK];
    ssize_t size = read(from_owner, metadata, sizeof metadata);
    if (size < 0)
        exit(1);

    tl_agent *agent;
    tl_peer *owner;
    tl_region_id ours;
    tl_region_info theirs;
    check(tl_agent_create("reader", NULL, 0, &agent));
    check(tl_register(agent, words, sizeof words, 0, NULL, &ours));
    check(tl_peer_add(agent, metadata, (size_t)size, &owner));
    check(tl_region_find(owner, "words", &theirs, sizeof theirs));

    tl_layout *pool, *source, *destination;
    tl_run all_theirs = {.size = BLOCK, .stride = BLOCK, .count = theirs.size / BLOCK};
    tl_run all_ours = {.size = BLOCK, .stride = BLOCK, .count = 3};
    int32_t wanted[] = {2, 4, 0};
    check(tl_layout_create(owner, theirs.id, &all_theirs, 1, &pool));
    check(tl_layout_select(pool, wanted, 3, TL_INT32, &source));
    check(tl_layout_create(tl_agent_self(agent), ours, &all_ours, 1, &destination));

    tl_transfer *transfer;
    check(tl_transfer_create(source, destination, &transfer));
    check(tl_transfer_set_notification(transfer, "done", 4));
    check(tl_transfer_post(transfer));
    check(tl_transfer_wait(transfer, TEN_SECONDS));
    printf("%s %s %s %s\n", words[0], words[1], words[2], tl_peer_name(owner));

    tl_transfer_release(transfer);
    tl_layout_release(destination);
    tl_layout_release(source);
    tl_layout_release(pool);
    tl_peer_release(owner);
    tl_agent_release(agent);
}

int main(void)
{
    int channel[2], status = 1;
    if (pipe(channel))
        return 1;
    pid_t child = fork();
    if (child == 0) {
        close(channel[1]);
        pull(channel[0]);
        return 0;
    }
    own(channel[1]);
    waitpid(child, &status, 0);
    return status != 0;
}
