#include "weights/checkpoint.h"

#include "platform/loader.h"
#include "weights/views.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#define SUFFIX ".safetensors"
#define SINGLE "model" SUFFIX
#define INDEX SINGLE ".index.json"
#define LENGTH_SIZE 8 /* a file begins with the size of its header */
#define HEADERS_AT_ONCE (128 * MIB)

struct checkpoint_file {
    UT_hash_handle hh;
    tl_region_id region;
    uint64_t size;
    uint64_t from, count;  /* the bytes to read next */
    struct stat opened_as; /* on a disk */
    char path[];
};

struct checkpoint_name {
    UT_hash_handle hh;
    const struct checkpoint_file *indexed_in, *found_in;
};

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* Gives the file of that name in the folder, which is the first `length` bytes of `folder`. It is
 * listed if it is new. NULL without memory. */
static struct checkpoint_file *file_in(struct checkpoint_file **files, const char *folder,
                                       size_t length, const char *name)
{
    size_t size = length + strlen(name) + 2;
    struct checkpoint_file *file = calloc(1, sizeof *file + size), *known;
    if (!file)
        return NULL;
    snprintf(file->path, size, "%.*s%s%s", (int)length, folder,
             length && *name && folder[length - 1] != '/' ? "/" : "", name);
    HASH_FIND_STR(*files, file->path, known);
    if (!known)
        HASH_ADD_STR(*files, path, file);
    if (!known && HASH_ADDED(file, hh))
        return file;
    free(file);
    return known;
}

/* Sets each file's size, which is UINT64_MAX if it is missing. */
static tl_status query(const struct checkpoint *checkpoint, struct checkpoint_file *files)
{
    size_t count = HASH_COUNT(files), i = 0;
    const char **paths = calloc(count + 1, sizeof *paths + sizeof(int64_t));
    if (!paths)
        return FAIL_NO_MEMORY("a list of files");
    int64_t *sizes = (int64_t *)(paths + count);
    for (const struct checkpoint_file *file = files; file; file = file->hh.next)
        paths[i++] = file->path;
    tl_status status = tl_store_query(checkpoint->store, paths, count, sizes);
    for (struct checkpoint_file *file = files; file && !status; file = file->hh.next)
        file->size = (uint64_t)*sizes++;
    free((void *)paths);
    return status;
}

static tl_status open_file(const struct checkpoint *checkpoint, struct checkpoint_file *file)
{
    /* A file's own size, in case it has been replaced since it was asked for. */
    int64_t size = checkpoint->is_on_disk ? TL_ITEM_SIZE : (int64_t)file->size;
    tl_region_info item;
    if (checkpoint->is_on_disk)
        stat(file->path, &file->opened_as); /* registering says what is wrong, if this fails */
    tl_status status = tl_store_register(checkpoint->store, file->path, TL_ITEM_ONE_VERSION, size,
                                         &item, sizeof item);
    if (!status) {
        file->region = item.id;
        file->size = item.size;
    }
    return status;
}

static void close_files(const struct checkpoint *checkpoint, struct checkpoint_file **files)
{
    for (const struct checkpoint_file *file = *files; file; file = file->hh.next) {
        if (file->region)
            tl_store_deregister(checkpoint->store, file->region);
    }
    HASH_DESTROY_ALL(hh, *files, free);
}

typedef tl_status use_fn(struct checkpoint *checkpoint, struct checkpoint_file *file,
                         const char *bytes);

/* Reads a range of each file from `file` up to `end`, many in one transfer, and passes each on. */
static tl_status read_ranges(struct checkpoint *checkpoint, struct checkpoint_file *file,
                             const struct checkpoint_file *end, use_fn *use)
{
    tl_status status = TL_OK;
    while (file != end && !status) {
        struct checkpoint_file *last = file;
        uint64_t total = 0, start = 0;
        for (; last != end && total < HEADERS_AT_ONCE; last = last->hh.next)
            total += last->count;
        struct buffer buffer = {0};
        struct moves moves = {checkpoint->store, tl_agent_self(checkpoint->agent),
                              buffer_open(&buffer, checkpoint->agent, total + 1, false)};
        for (struct checkpoint_file *at = file; at != last; start += at->count, at = at->hh.next)
            moves_add_bytes(&moves, &(struct view){buffer.region, start},
                            &(struct view){at->region, at->from}, at->count);
        status = moves_run(&moves);
        for (start = 0; file != last && !status; file = file->hh.next) {
            const char *bytes = buffer.memory + start;
            start += file->count;
            status = use(checkpoint, file, bytes);
        }
        buffer_close(&buffer, checkpoint->agent);
    }
    return status;
}

static tl_status parsed(const struct checkpoint *checkpoint, const struct checkpoint_file *file,
                        tl_status status)
{
    if (plugin_result(&checkpoint->parser->plugin, status) == TL_ERR_METADATA)
        return FAIL(status, "'%s' is damaged: %s", file->path, tl_last_error());
    return status ?: checkpoint->status;
}

/* ---- Which files there are ---- */

static void visit_index(void *argument, const char *text, const char *path)
{
    struct checkpoint *checkpoint = argument;
    const char *index = checkpoint->current->path, *slash = strrchr(index, '/');
    struct checkpoint_name *name;
    HASH_FIND_STR(checkpoint->names, text, name);
    if (name && !(name->indexed_in = file_in(&checkpoint->files, index,
                                             slash ? (size_t)(slash + 1 - index) : 0, path)))
        checkpoint->status = FAIL_NO_MEMORY("a list of files");
}

static tl_status use_index(struct checkpoint *checkpoint, struct checkpoint_file *file,
                           const char *bytes)
{
    checkpoint->current = file;
    return parsed(checkpoint, file,
                  checkpoint->parser->read_index(bytes, file->count, visit_index, checkpoint));
}

/* Lists only the files that hold wanted tensors. */
static tl_status list_from_index(struct checkpoint *checkpoint, struct checkpoint_file *index)
{
    tl_status status = open_file(checkpoint, index);
    if (!status && index->size > MAX_SAFETENSORS_JSON)
        return FAIL(TL_ERR_LIMIT, "an index has at most %d bytes, unlike '%s'",
                    MAX_SAFETENSORS_JSON, index->path);
    index->count = index->size;
    checkpoint->has_index = true;
    return status ?: read_ranges(checkpoint, index, index->hh.next, use_index);
}

static int is_safetensors(const struct dirent *entry)
{
    return *entry->d_name != '.' && ends_with(entry->d_name, SUFFIX);
}

static tl_status list_folder(struct checkpoint *checkpoint)
{
    const char *path = checkpoint->path;
    struct dirent **entries;
    int count = scandir(path, &entries, is_safetensors, alphasort);
    if (count < 0 && errno == ENOTDIR)
        return FAIL(TL_ERR_INVALID, "it is neither a regular file nor a folder");
    if (count < 0)
        return FAIL(errno == ENOENT   ? TL_ERR_NOT_FOUND
                    : errno == EACCES ? TL_ERR_DENIED
                                      : TL_ERR_IO,
                    "cannot open it: %m");
    tl_status status = count ? TL_OK : FAIL(TL_ERR_NOT_FOUND, "that folder has no *" SUFFIX);
    for (int i = 0; i < count; free(entries[i++])) {
        if (!file_in(&checkpoint->files, path, strlen(path), entries[i]->d_name))
            status = FAIL_NO_MEMORY("a list of files");
    }
    free((void *)entries);
    return status;
}

static tl_status list_one(struct checkpoint *checkpoint, const struct checkpoint_file *file)
{
    return file_in(&checkpoint->files, "", 0, file->path) ? TL_OK : FAIL_NO_MEMORY("a file");
}

static bool exists(const struct checkpoint_file *file)
{
    return file && file->size != UINT64_MAX;
}

static tl_status choose_files(struct checkpoint *checkpoint, struct checkpoint_file *itself,
                              struct checkpoint_file *index, const struct checkpoint_file *single)
{
    if (exists(itself))
        return ends_with(itself->path, ".json") ? list_from_index(checkpoint, itself)
                                                : list_one(checkpoint, itself);
    if (exists(index))
        return list_from_index(checkpoint, index);
    if (checkpoint->is_on_disk)
        return list_folder(checkpoint);
    if (exists(single))
        return list_one(checkpoint, single);
    return FAIL(TL_ERR_NOT_FOUND,
                "'%s' has no such object, and no " INDEX " or " SINGLE " under that prefix",
                tl_peer_name(checkpoint->store));
}

static tl_status list_files(struct checkpoint *checkpoint)
{
    const char *path = checkpoint->path;
    bool is_folder = !*path || ends_with(path, "/");
    struct checkpoint_file *guesses = NULL;
    struct checkpoint_file *index = file_in(&guesses, path, strlen(path), INDEX);
    struct checkpoint_file *single = file_in(&guesses, path, strlen(path), SINGLE);
    struct checkpoint_file *itself = is_folder ? NULL : file_in(&guesses, path, strlen(path), "");
    tl_status status = index && single && (itself || is_folder) ? query(checkpoint, guesses)
                                                                : FAIL_NO_MEMORY("a list of files");
    if (!status)
        status = choose_files(checkpoint, itself, index, single);
    close_files(checkpoint, &guesses);
    return status;
}

/* ---- What is in them ---- */

static tl_status use_length(struct checkpoint *checkpoint, struct checkpoint_file *file,
                            const char *bytes)
{
    file->from = LENGTH_SIZE;
    file->count = read_u64(&((struct reader){(const uint8_t *)bytes, LENGTH_SIZE}));
    if (file->count <= MIN(file->size - LENGTH_SIZE, MAX_SAFETENSORS_JSON))
        return TL_OK;
    return FAIL(TL_ERR_METADATA,
                "'%s' is damaged, or is not safetensors: it has %" PRIu64
                " bytes, and gives %" PRIu64 " as the size of its header",
                file->path, file->size, file->count);
}

static void visit_entry(void *argument, const struct safetensors_entry *entry)
{
    struct checkpoint *checkpoint = argument;
    const struct checkpoint_file *file = checkpoint->current;
    struct checkpoint_name *name;
    HASH_FIND_STR(checkpoint->names, entry->name, name);
    if (checkpoint->status || !name || (checkpoint->has_index && name->indexed_in != file))
        return;
    tl_tensor tensor = {entry->name, .dtype = entry->dtype, entry->rank, entry->shape};
    if (name->found_in)
        checkpoint->status =
            FAIL(TL_ERR_INVALID, "'%s' is in both '%s' and '%s'; name one file, or an index",
                 entry->name, name->found_in->path, file->path);
    else if (!entry->dtype || entry->rank > TL_MAX_DIMENSIONS)
        checkpoint->status = FAIL(TL_ERR_UNSUPPORTED,
                                  "'%s' in '%s' is %.32s in %zu dimensions, which cannot be loaded",
                                  entry->name, file->path, entry->dtype_name, entry->rank);
    else
        checkpoint->status = shards_add(&checkpoint->held, &tensor, strlen(entry->name));
    if (checkpoint->status)
        return;
    name->found_in = file;
    struct shard *shard = &checkpoint->held.at[checkpoint->held.count - 1];
    shard->region = file->region;
    shard->start = file->from + file->count + entry->begin;
}

static tl_status use_header(struct checkpoint *checkpoint, struct checkpoint_file *file,
                            const char *bytes)
{
    checkpoint->current = file;
    return parsed(checkpoint, file,
                  checkpoint->parser->read_header(bytes, file->count,
                                                  file->size - file->from - file->count,
                                                  visit_entry, checkpoint));
}

/* For a file that the index names, and that is not there. */
static tl_status missing(const struct checkpoint *checkpoint, const struct checkpoint_file *file)
{
    const struct checkpoint_name *name = checkpoint->names;
    while (name && name->indexed_in != file)
        name = name->hh.next;
    return FAIL(TL_ERR_NOT_FOUND, "there is no file '%s'%s%s%s", file->path,
                name ? ", where the index puts '" : "", name ? (const char *)name->hh.key : "",
                name ? "'" : "");
}

static tl_status open_files(struct checkpoint *checkpoint)
{
    tl_status status = query(checkpoint, checkpoint->files);
    for (struct checkpoint_file *file = checkpoint->files; file && !status; file = file->hh.next) {
        status = exists(file) ? open_file(checkpoint, file) : missing(checkpoint, file);
        file->count = LENGTH_SIZE;
        if (!status && file->size < LENGTH_SIZE)
            status = FAIL(TL_ERR_METADATA, "'%s' is damaged: it has only %" PRIu64 " bytes",
                          file->path, file->size);
    }
    return status;
}

static tl_status list_names(struct checkpoint *checkpoint)
{
    const struct shards *wanted = checkpoint->wanted;
    size_t name_bytes = 0;
    if (!(checkpoint->name_pool = calloc(wanted->count + 1, sizeof *checkpoint->name_pool)))
        return FAIL_NO_MEMORY("a list of names");
    for (size_t i = 0; i < wanted->count; i++) {
        const char *text = wanted->at[i].name;
        struct checkpoint_name *name;
        HASH_FIND_STR(checkpoint->names, text, name);
        if (!name) {
            name = &checkpoint->name_pool[i];
            HASH_ADD_KEYPTR(hh, checkpoint->names, text, strlen(text), name);
        }
        if (!HASH_ADDED(name, hh))
            return FAIL_NO_MEMORY("a list of names");
        name_bytes += strlen(text);
    }
    return shards_reserve(&checkpoint->held, wanted->count, wanted->count * TL_MAX_DIMENSIONS,
                          name_bytes);
}

tl_status checkpoint_open(struct checkpoint *checkpoint)
{
    return list_names(checkpoint)
               ?: list_files(checkpoint)
               ?: open_files(checkpoint)
               ?: read_ranges(checkpoint, checkpoint->files, NULL, use_length)
               ?: read_ranges(checkpoint, checkpoint->files, NULL, use_header);
}

tl_status checkpoint_check_unchanged(const struct checkpoint *checkpoint)
{
    for (const struct checkpoint_file *file = checkpoint->files; file; file = file->hh.next) {
        const struct stat *then = &file->opened_as;
        struct stat now;
        if (checkpoint->is_on_disk && !stat(file->path, &now) && now.st_dev == then->st_dev &&
            now.st_ino == then->st_ino &&
            (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
             now.st_mtim.tv_nsec != then->st_mtim.tv_nsec))
            return FAIL(TL_ERR_STALE, "'%s' was written to meanwhile; load it again", file->path);
    }
    return TL_OK;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    close_files(checkpoint, &checkpoint->files);
    HASH_CLEAR(hh, checkpoint->names);
    free(checkpoint->name_pool);
    shards_free(&checkpoint->held);
}
