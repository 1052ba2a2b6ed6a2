#include "core/inbox.h"

#include "core/agent.h"
#include "platform/fd.h"
#include "platform/util.h"

#define BACKLOG_BYTES (64 * MIB)

struct letter {
    tl_notification notification;
    struct letter *prev, *next;
    char bytes[]; /* the message, then the sender's name */
};

struct letter *letter_new(const char *sender, size_t size, void **message)
{
    size_t sender_size = strlen(sender) + 1;
    struct letter *letter = malloc(sizeof *letter + size + sender_size);
    if (!letter)
        return NULL;
    letter->notification =
        (tl_notification){.sender = memcpy(letter->bytes + size, sender, sender_size),
                          .message = letter->bytes,
                          .size = size};
    *message = letter->bytes;
    return letter;
}

void letter_free(struct letter *letter)
{
    free(letter);
}

void tl_notification_release(tl_notification *notification)
{
    if (notification)
        letter_free(CONTAINER_OF(notification, struct letter, notification));
}

static void free_all(struct letter *letters)
{
    struct letter *letter, *next;
    DL_FOREACH_SAFE (letters, letter, next)
        letter_free(letter);
}

static bool is_full(const tl_agent *agent)
{
    return agent->inbox.count >= agent->options.notification_backlog ||
           agent->inbox.bytes >= BACKLOG_BYTES;
}

static void push(struct inbox *inbox, struct inbox_source *source, struct letter *letter)
{
    if (!inbox->letters && inbox->fd >= 0)
        flag_set(inbox->fd, true);
    DL_APPEND(inbox->letters, letter);
    inbox->count++;
    inbox->bytes += letter->notification.size;
    source->queued++;
}

static struct letter *pop(struct inbox *inbox)
{
    struct letter *letter = inbox->letters;
    DL_DELETE(inbox->letters, letter);
    inbox->count--;
    inbox->bytes -= letter->notification.size;
    if (!inbox->letters && inbox->fd >= 0 && !inbox->is_closed)
        flag_set(inbox->fd, false);
    return letter;
}

void inbox_offer(tl_agent *agent, struct inbox_source *source, struct letter *letter)
{
    struct inbox *inbox = &agent->inbox;
    while (!inbox->is_collected && is_full(agent)) {
        letter_free(pop(inbox));
        if (!inbox->dropped++)
            log_write(&agent->log, LOG_INFO, "nothing collects notifications; dropping the oldest");
    }
    /* Sources hold letters only while the inbox is full, so this overtakes none. */
    if (!is_full(agent)) {
        push(inbox, source, letter);
        progress_announce(&agent->progress);
        return;
    }
    if (!source->held)
        DL_APPEND(inbox->holding, source);
    DL_APPEND(source->held, letter);
    source->held_count++;
    source->held_bytes += letter->notification.size;
}

/* Sources take turns. */
static void release_held(tl_agent *agent)
{
    struct inbox *inbox = &agent->inbox;
    while (inbox->holding && !is_full(agent)) {
        struct inbox_source *source = inbox->holding;
        struct letter *letter = source->held;
        DL_DELETE(source->held, letter);
        source->held_count--;
        source->held_bytes -= letter->notification.size;
        DL_DELETE(inbox->holding, source);
        if (source->held)
            DL_APPEND(inbox->holding, source);
        push(inbox, source, letter);
        source->released(source);
        progress_announce(&agent->progress);
    }
}

void inbox_withdraw(struct inbox *inbox, struct inbox_source *source)
{
    if (source->held)
        DL_DELETE(inbox->holding, source);
    free_all(source->held);
    source->held = NULL;
}

void inbox_close(tl_agent *agent)
{
    agent->inbox.is_closed = true;
    if (agent->inbox.fd >= 0)
        flag_set(agent->inbox.fd, true);
    progress_announce(&agent->progress);
}

void inbox_destroy(struct inbox *inbox)
{
    free_all(inbox->letters);
    fd_close(&inbox->fd);
}

static bool has_news(void *argument)
{
    const struct inbox *inbox = argument;
    return inbox->letters || inbox->is_closed;
}

tl_status tl_notification_take(tl_agent *agent, int64_t timeout, tl_notification **taken,
                               size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(taken || !capacity);
    *count = 0;
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    struct inbox *inbox = &agent->inbox;
    agent_lock(agent);
    inbox->is_collected = true;
    progress_wait(&agent->progress, has_news, inbox, timeout);
    bool has_any = inbox->letters;
    while (*count < capacity && inbox->letters)
        taken[(*count)++] = &pop(inbox)->notification;
    release_held(agent);
    bool is_closed = inbox->is_closed;
    agent_unlock(agent);
    return has_any ? TL_OK : is_closed ? agent_closed_error(agent) : TL_PENDING;
}

tl_status tl_notification_fd(tl_agent *agent, int *fd)
{
    REQUIRE(agent && fd);
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    struct inbox *inbox = &agent->inbox;
    if (inbox->fd < 0 && (inbox->fd = flag_open()) >= 0 && inbox->letters)
        flag_set(inbox->fd, true);
    if (inbox->fd < 0)
        status = FAIL(TL_ERR_SYSTEM, "cannot create a descriptor for notifications: %m");
    inbox->is_collected |= !status;
    *fd = inbox->fd;
    agent_unlock(agent);
    return status;
}
