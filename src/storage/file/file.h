/* The store for files and block devices. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <sys/types.h>
#include <towline/store.h>

extern const tl_store_backend file_backend;

struct file {
    int fd; /* for an atomic item, of its directory */
    bool is_callers, is_atomic, is_direct;
    bool writes_in_turn; /* the kernel takes cached writes to one file one at a time */
    int open_flags;
    size_t alignment;        /* for direct I/O; a whole number of pages */
    sem_t cached_writers[2]; /* of short batches and of long ones */
    /* Held while O_DIRECT is off, to write a partial page. */
    pthread_mutex_t flags_lock;
    _Atomic int batches_unmapped; /* of rows at a wide stride, before mapping is tried again */
    char *target;   /* its directory's identity and its name there, if it is writable */
    void *gpu_file; /* cuFile's handle, or NULL */
    dev_t device;
    ino_t inode; /* of a caller's descriptor, with its generation mixed in */
    char path[];
};

struct file_store {
    const tl_uring *uring; /* NULL for the thread pool */
    bool uses_gpudirect;
};

struct file_worker {
    const tl_uring *uring; /* NULL where io_uring is not used */
    void *ring;            /* made on first use */
    int64_t ring_retry_at;
    char *bounce; /* made on first use */
};

/* file.c */
/* Opens the worker's ring on first use. False if the worker has to do without one for now. */
bool worker_has_ring(struct file_worker *worker);
void worker_drop_ring(struct file_worker *worker);

/* item.c */
/* openat(), retried while the process is out of descriptors and the job is not cancelled. Gives -1
 * and errno, or a descriptor for fd_close(). */
int file_open_retrying(struct file_worker *worker, tl_job *job, int directory, const char *path,
                       int flags, mode_t mode);
#define FD_LINK_SIZE 32
/* The descriptor's name in /proc. */
const char *file_link(int fd, char link[FD_LINK_SIZE]);
tl_status file_reopen(void *worker, tl_job *job, void *item);
tl_status file_open(void *store, tl_item *spec, void **item);
void file_close(void *item);
tl_status file_query(void *worker, tl_job *job, const char *path, int64_t *size);
/* Fails if the caller has closed its descriptor, or reused the number for another file. */
tl_status file_check(const struct file *file);
struct file *file_new(const char *path);
tl_status status_from_errno(void);

/* publish.c */
tl_status file_begin(void *worker, tl_job *job, void *item, uint64_t size, uint64_t part_size,
                     void **draft);
tl_status file_commit(void *worker, tl_job *job, void *draft);
void file_end(void *worker, void *draft);
struct file *file_of_draft(const void *draft);

/* rows.c */
/* TL_PENDING, with the extent unchanged, if the rows must be read one by one. */
tl_status rows_read_mapped(const tl_extent *rows);

/* io.c */
tl_status file_read(void *worker, tl_job *job, tl_extent *extents, size_t count);
bool file_read_cached(tl_extent *extents, size_t count);
tl_status file_write(void *worker, tl_job *job, tl_extent *extents, size_t count);
