/* A process that runs `towline partner`. Messages travel on its standard input and output, so it
 * runs just as well behind ssh, kubectl exec or srun; it ends when its input does. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>
#include <towline/towline.h>

struct partner {
    pid_t pid;
    int send_fd, receive_fd;
};

/* `command` is a shell command that runs `towline` somewhere; NULL runs this program here. */
tl_status partner_start(struct partner *partner, const char *command);
void partner_stop(struct partner *partner);

/* Blocking calls, which return false unless all the bytes moved. */
bool read_exactly(int fd, void *into, size_t size);
bool write_exactly(int fd, const void *from, size_t size);
