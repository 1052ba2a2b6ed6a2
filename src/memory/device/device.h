/* GPUs, whichever runtime drives them. A process uses one runtime, opened by the first call that
 * needs it, and numbers its GPUs as that does.
 *
 * Every call is thread-safe, leaves the thread's current context and device as it found them, and
 * is harmless while some stream is being captured. None synchronises a whole device on purpose, but
 * those marked slow may wait in the driver, so they are never made under an agent's lock.
 * Errors: TL_ERR_UNSUPPORTED names what is missing; TL_ERR_SYSTEM names the call and its result.
 */
#pragma once

#include "memory/device/segment.h"

#include <stdbool.h>
#include <towline/towline.h>

/* ---- Memory ---- */

struct device_range {
    int gpu;
    const char *unshareable; /* why no other process can map it, and the remedy; or NULL. Static. */
    bool has_fabric;         /* it has fabric handles, which hosts of one NVLink domain can map */
    bool is_swappable; /* virtual memory management: its allocator can change the pages under it */
    bool is_divided;   /* into allocations that no single copy of the driver's may cross */
};

/* Slow. Checks that the range, which is not empty, is all memory of one GPU that a kernel can use.
 * From then on the application's synchronous fills and copies of it end before they return.
 * Errors: TL_ERR_INVALID for host memory, TL_ERR_RANGE if it is not all allocated, TL_ERR_DENIED if
 * its GPU has not been given access. */
tl_status device_inspect(uint64_t address, uint64_t size, struct device_range *range);

/* Slow, but makes no context on the GPU. Errors: TL_ERR_INVALID if there is none of that number. */
tl_status device_check_number(int gpu);

/* Slow. Checks the number, and makes the GPU ready for everything below, kernels included, once. */
tl_status device_prepare(int gpu);

/* The GPU whose own memory this is, or -1. Cheap, and asks only a runtime that the process has
 * already started. */
int device_claiming(uint64_t address);

/* Whether this is host memory that the runtime has pinned. False until another call has opened it.
 */
bool device_has_pinned(uint64_t address);

/* Where the GPU reaches a range of host memory. Errors: TL_ERR_UNSUPPORTED unless it was all pinned
 * by one call, and still is. */
tl_status device_find_pinned(int gpu, uint64_t address, uint64_t size, uint64_t *device_address);

#define DEVICE_BUS_ID_SIZE 32

/* Slow. Its PCI address as sysfs spells it, such as "0000:3b:00.0". */
tl_status device_bus_id(int gpu, char id[DEVICE_BUS_ID_SIZE]);

/* Slow. Runs `work` with the GPU current, for another library that calls the driver itself. */
tl_status device_run_on(int gpu, tl_status (*work)(void *argument), void *argument);

/* The rest of this section is slow. */

/* Host memory that every GPU reads and writes coherently, at the same address. Page-aligned. */
tl_status device_alloc_pinned(int gpu, size_t size, void **address);
void device_free_pinned(int gpu, void *address);

tl_status device_alloc(int gpu, size_t size, uint64_t *address);
/* Memory that other GPUs map and store into while this one's kernels read it. It has fabric handles
 * where the host has an IMEX channel. */
tl_status device_alloc_shared(int gpu, size_t size, uint64_t *address);
/* For the results of both. */
void device_free(int gpu, uint64_t address);

/* From any host memory. The bytes are there when it returns. */
tl_status device_upload(int gpu, uint64_t to, const void *from, size_t size);

/* ---- Work ---- */

/* A non-blocking stream of high priority. Threads may share it. */
struct device_queue;
struct device_event;

/* Slow. Its kernels use at most `share` percent of the GPU's multiprocessors. Below 100, long
 * stretches of neighbouring segments go to the copy engines. */
tl_status device_queue_open(int gpu, unsigned share, struct device_queue **queue);
/* Slow. The queue's work must have ended or failed. */
void device_queue_close(struct device_queue *queue);

/* At most one launch and one batch for the copy engines. The list is in pinned memory and is not
 * empty. This call reorders it, and it must then stay as it is until the copy has ended. */
tl_status device_queue_copy(struct device_queue *queue, struct segment *segments, size_t count);
/* Like device_queue_copy(), for a list with segments in a range that `is_divided`. It asks the
 * driver where each allocation ends, and may make more batches. */
tl_status device_queue_copy_divided(struct device_queue *queue, struct segment *segments,
                                    size_t count);
/* Adds to an aligned 64-bit word, atomically at system scope, after the queue's earlier work. */
tl_status device_queue_add(struct device_queue *queue, uint64_t address, uint64_t value);
/* Slow. Waits for all its work. After an error, part of a copy may be running until then. */
void device_queue_drain(struct device_queue *queue);
/* The runtime's handle, for device_event_record(). */
void *device_queue_stream(const struct device_queue *queue);

tl_status device_event_open(int gpu, struct device_event **event);
void device_event_close(struct device_event *event);

/* Marks the work that is in `stream` now; NULL is the legacy default stream. When the event has
 * happened, that work's writes are visible to the host and to other processes.
 * Errors: TL_ERR_INVALID if the stream is another GPU's, or is being captured. */
tl_status device_event_record(struct device_event *event, void *stream);
/* TL_OK once the event has completed, TL_PENDING until then, or the error that ended the work. */
tl_status device_event_query(struct device_event *event);
/* Slow. Sleeps until the event has completed. */
tl_status device_event_wait(struct device_event *event);

/* ---- Kernels of other parts of the library ---- */

/* Lists of embedded.h. */
struct device_program {
    const struct embedded_file *sources, *cuda_images;
};

/* Slow. The kernels stay loaded for good. Errors: TL_ERR_UNSUPPORTED. */
tl_status device_load(int gpu, const struct device_program *program, const char *const *names,
                      size_t count, void **kernels);
/* For a kernel with one parameter. The stream may be one that is being captured. */
tl_status device_launch(int gpu, void *kernel, unsigned blocks, unsigned threads, void *stream,
                        const void *argument);
/* Of a GPU that has been prepared. */
unsigned device_multiprocessors(int gpu);

/* ---- Sharing between processes. Every call is slow. ---- */

/* An IPC handle of a whole allocation, or a descriptor or a fabric handle for each chunk. */
enum device_sharing { SHARED_BY_HANDLE = 1, SHARED_BY_DESCRIPTORS = 2, SHARED_BY_FABRIC = 4 };

/* Plain bytes that cross to the importer, which does not trust them. */
struct device_offer {
    uint64_t process; /* random; an importer in the same process needs no handle */
    uint32_t runtime, sharing;
    int32_t gpu;
    uint32_t reserved;
    uint64_t base, size; /* the owner's addresses that will be mapped; they cover the range */
    uint8_t handle[64];
};

/* One physical allocation behind a range of virtual memory management. */
struct device_chunk {
    uint64_t address, size;
    uint64_t id;        /* see device_chunk_id() */
    uint8_t handle[64]; /* for SHARED_BY_FABRIC */
};

struct device_mapping;

/* The range is one that device_inspect() found shareable. Another host gets only fabric handles.
 * Errors: TL_ERR_RANGE or TL_ERR_INVALID if some of its pages have gone since. */
tl_status device_export(uint64_t address, uint64_t size, bool is_for_other_host,
                        struct device_offer *offer);

/* Exports the offer's chunk that begins at `address`, which is its base or the end of the previous
 * chunk. The descriptor, or -1, is the caller's, for fd_close(). */
tl_status device_export_chunk(const struct device_offer *offer, uint64_t address,
                              struct device_chunk *chunk, int *fd);

/* Names the pages that are at this address now; no others ever get that number. 0 without any. */
uint64_t device_chunk_id(uint64_t address);

/* Begins a mapping for kernels on `gpu` to read and write. Those of one IPC handle share the
 * driver's. */
tl_status device_import(const struct device_offer *offer, int gpu, struct device_mapping **mapping);

/* The owner's address of the next chunk that the mapping needs, or 0 once it is complete. */
uint64_t device_mapping_wants(const struct device_mapping *mapping);

/* The descriptor stays the caller's. Errors: TL_ERR_PROTOCOL unless it is the chunk that is wanted,
 * within the offer. */
tl_status device_import_chunk(struct device_mapping *mapping, const struct device_chunk *chunk,
                              int fd);

/* Where the offer's base is here, in a complete mapping. All of the offer's size is mapped. */
uint64_t device_mapping_base(const struct device_mapping *mapping);

/* Closes a mapping, complete or not. No kernel may still use it. */
void device_mapping_close(struct device_mapping *mapping);

/* ---- GPUDirect Storage, through cuFile. Every call is slow. ---- */

/* Opens the library, once. Errors: TL_ERR_UNSUPPORTED, with the reason. */
tl_status device_files_prepare(void);

/* The descriptor stays open until device_file_close(). */
tl_status device_file_open(int fd, void **file);
void device_file_close(void *file);

/* Like pread() and pwrite(), but the result is the bytes moved or a negated errno. */
int64_t device_file_move(void *file, bool writes, int gpu, uint64_t address, size_t size,
                         uint64_t offset);
