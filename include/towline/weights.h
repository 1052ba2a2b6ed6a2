/* Moving a whole model in one call: from the ranks that publish it, or from safetensors files.
 *
 * Each side lists the shards that it has or wants, by name. Towline finds who holds each part,
 * reshards and casts. The conventions of towline.h hold; docs/weights.md is the manual.
 */
#ifndef TOWLINE_WEIGHTS_H
#define TOWLINE_WEIGHTS_H

#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TL_MAX_TENSORS (1 << 18) /* in one model, pull or load */
#define TL_MAX_DIMENSIONS 8
#define TL_MAX_TENSOR_NAME 1023 /* bytes */
#define TL_MAX_MODEL_NAME 200   /* bytes */
#define TL_MAX_PUBLISHERS 4096  /* of one pull */

typedef struct tl_model tl_model;
typedef struct tl_pull tl_pull;

typedef enum tl_dtype {
    TL_DTYPE_NONE,
    TL_DTYPE_FLOAT32, /* this and the next two are cast into one another */
    TL_DTYPE_BFLOAT16,
    TL_DTYPE_FLOAT16,
    TL_DTYPE_FLOAT64,
    TL_DTYPE_FLOAT8_E4M3FN,
    TL_DTYPE_FLOAT8_E4M3FNUZ,
    TL_DTYPE_FLOAT8_E5M2,
    TL_DTYPE_FLOAT8_E5M2FNUZ,
    TL_DTYPE_FLOAT8_E8M0FNU,
    TL_DTYPE_FLOAT4_E2M1FN_X2, /* an element is a byte that holds two values */
    TL_DTYPE_BOOL,
    TL_DTYPE_INT8,
    TL_DTYPE_INT16,
    TL_DTYPE_INT32,
    TL_DTYPE_INT64,
    TL_DTYPE_UINT8,
    TL_DTYPE_UINT16,
    TL_DTYPE_UINT32,
    TL_DTYPE_UINT64,
    TL_DTYPE_COMPLEX64,
    TL_DTYPE_COMPLEX128
} tl_dtype;

/* torch's name, such as "bfloat16", and the bytes of an element; NULL and 0 if it is no dtype. */
TL_API const char *tl_dtype_name(tl_dtype dtype);
TL_API size_t tl_dtype_size(tl_dtype dtype);

/* A named tensor in the caller's memory, or a box of one. A name may come in several boxes. The
 * calls copy this description; the memory must stay mapped until the model or pull is closed. */
typedef struct tl_tensor {
    const char *name;
    void *data;     /* the first element */
    uint32_t flags; /* 0 for the host, TL_REGION_ON_GPU(n) or TL_REGION_ON_ANY_GPU */
    tl_dtype dtype;
    size_t rank;
    const uint64_t *shape;
    const int64_t *strides;     /* in bytes; NULL for row-major order */
    const uint64_t *full_shape; /* of the tensor that this is a box of; NULL if it is all of it */
    const uint64_t *offset;     /* of the box, in elements; NULL for zeros */
} tl_tensor;

/* ---- Publishing ---- */

typedef struct tl_model_info {
    uint64_t version;
    uint64_t pulls;      /* in flight */
    tl_region_id region; /* metadata that has this region is the permission to pull */
} tl_model_info;

/* Lets peers pull the tensors, as `version`, which is at least 1. Export the agent's metadata
 * afterwards. Errors: those of tl_register(), TL_ERR_INVALID if the name is taken. */
TL_API tl_status tl_model_publish(tl_agent *agent, const char *name, const tl_tensor *tensors,
                                  size_t count, uint64_t version, tl_model **model);

/* Makes new pulls wait, and gives those in flight up to the patience's timeout to end. When this
 * returns the tensors may be changed, and the pulls that have not ended will fail as stale.
 * Errors: TL_ERR_BUSY during another update, TL_ERR_CANCELLED. */
TL_API tl_status tl_model_begin_update(tl_model *model, const tl_patience *patience);

/* Starts the next version. GPU work on the tensors must have ended. Unless `is_complete`, the
 * tensors may be half changed, so pulls fail as stale until a later update is complete. */
TL_API tl_status tl_model_end_update(tl_model *model, int is_complete);

TL_API tl_status tl_model_describe(tl_model *model, tl_model_info *info, size_t info_size);

/* Withdraws the model; pulls in flight fail as stale. Closing again does nothing. After
 * TL_ERR_BUSY, a frozen peer has GPU tensors mapped, and they must stay allocated. */
TL_API tl_status tl_model_close(tl_model *model);

/* Closes the model and gives up the handle. */
TL_API void tl_model_release(tl_model *model);

/* ---- Pulling and loading ---- */

/* The fields describe the latest post. */
typedef struct tl_pull_info {
    tl_status status;       /* TL_ERR_INVALID before the first post */
    uint64_t version;       /* 0 until a pull has succeeded, and for a load */
    uint64_t bytes;         /* to fill, with tied tensors counted once; 0 until it is planned */
    uint64_t bytes_done;    /* of those */
    uint64_t bytes_relayed; /* of those done, how many came from another receiver */
    int64_t plan_duration;  /* nanoseconds to get the shapes and to plan; 0 if the plan was kept */
    int64_t duration;       /* nanoseconds from posting to the end; 0 while it runs */
} tl_pull_info;

/* Makes a pull of the model that each of the peers has published. Nothing moves until it is posted.
 * Errors: those of tl_register(), TL_ERR_NOT_FOUND if a peer's metadata lacks the model. */
TL_API tl_status tl_pull_create(tl_agent *agent, const char *name, tl_peer *const *peers,
                                size_t peer_count, const tl_tensor *into, size_t count,
                                tl_pull **pull);

/* Makes a pull from safetensors in a store. `path` names a file, an index, or the folder or prefix
 * that holds them. Each post reads the headers afresh.
 * Errors: those of tl_register(), TL_ERR_UNSUPPORTED without Jansson. */
TL_API tl_status tl_pull_create_load(tl_agent *agent, tl_peer *store, const char *path,
                                     const tl_tensor *into, size_t count, tl_pull **pull);

/* Starts the pull, or starts it again after it has ended. Never waits. Errors: TL_ERR_BUSY. */
TL_API tl_status tl_pull_post(tl_pull *pull);

/* Posts the pull behind the work that is in a GPU's stream, as tl_transfer_post_after() does. */
TL_API tl_status tl_pull_post_after(tl_pull *pull, int gpu, void *stream);

/* The outcome, or TL_PENDING when the timeout passes first; a timeout of 0 polls. After TL_OK every
 * tensor is of one version. These come before any tensor is written, and name the tensor:
 * TL_ERR_NOT_FOUND for a name or a part that nobody holds, TL_ERR_INVALID for another shape or
 * dtype, TL_ERR_METADATA for a damaged file. After the others the tensors are undefined:
 * TL_ERR_STALE if the model was changed or withdrawn, and those of a transfer. */
TL_API tl_status tl_pull_wait(tl_pull *pull, int64_t timeout);

/* When this returns the pull has ended, and nothing writes its tensors. */
TL_API void tl_pull_cancel(tl_pull *pull);

TL_API tl_status tl_pull_describe(tl_pull *pull, tl_pull_info *info, size_t info_size);

/* Puts `tag` in the queue, once, when the posted pull ends; at once if it already has. */
TL_API tl_status tl_queue_watch_pull(tl_queue *queue, tl_pull *pull, uint64_t tag);

/* Cancels the pull, and lets go of its tensors. Errors: as tl_model_close(). */
TL_API tl_status tl_pull_close(tl_pull *pull);

/* Closes the pull and gives up the handle. */
TL_API void tl_pull_release(tl_pull *pull);

#ifdef __cplusplus
}
#endif

#endif
