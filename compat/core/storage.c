/* NIXL's storage backends, on Towline's stores.
 *
 * A storage descriptor is (offset, length, id). Registering binds the id to a file descriptor, a
 * path or a key, which transfers then name by the id alone. Files are opened and closed outside the
 * lock, because their disk may hang.
 */
#include "agent.h"
#include "bindings.h"
#include "settings.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#define DESCRIPTOR "descriptor "         /* begins the name of a file that is registered by one */
#define FIXED_FLAGS (O_ACCMODE | O_SYNC) /* which fcntl() cannot change */

struct storage {
    tl_peer *store;
    bool holds_files, is_s3;
    pthread_mutex_t lock;
    struct id *ids;
};

nx_status storage_open(tl_agent *engine, const char *backend, const char *kind,
                       const tl_option *parameters, size_t count, struct storage **result)
{
    struct storage *storage = *result = calloc(1, sizeof *storage);
    if (!storage)
        return OUT_OF_MEMORY();
    storage->holds_files = !strcmp(kind, "file");
    storage->is_s3 = !strcmp(kind, "s3");
    pthread_mutex_init(&storage->lock, NULL);
    struct options options = {0};
    if (!strncmp(backend, "GDS", strlen("GDS")))
        options_add(&options, "gpudirect", "on");
    nx_status status =
        settings_for_store(kind, parameters, count, &options)
            ?: outcome_as(NX_ERR_BACKEND,
                          tl_store_open(engine, kind, options.at, options.count, &storage->store));
    options_drop(&options);
    tl_peer_info info;
    if (!status && !tl_peer_describe(storage->store, &info, sizeof info) &&
        strstr(info.explanation, "staged"))
        log_line(TL_LOG_WARN, "%s: %s", backend, info.explanation);
    return status;
}

void storage_free(struct storage *storage)
{
    if (!storage)
        return;
    if (storage->store)
        tl_peer_remove(storage->store);
    tl_peer_release(storage->store);
    bindings_free(&storage->ids);
    free(storage);
}

/* The path in "ro:PATH" or "rw,FLAG,...:PATH", or NULL if the text is not of that form. */
static const char *parse_path(const char *text, uint32_t *flags)
{
    static const struct {
        const char *name;
        uint32_t flag;
    } known[] = {{",direct", TL_ITEM_DIRECT},
                 {",sync", TL_ITEM_SYNC},
                 {",noatime", TL_ITEM_NO_ATIME},
                 {",create", TL_ITEM_CREATE}};
    if (text[0] != 'r' || (text[1] != 'o' && text[1] != 'w'))
        return NULL;
    bool writes = text[1] == 'w';
    *flags = writes ? TL_ITEM_WRITE : 0;
    text += 2;
    for (size_t i = 0; i < COUNT_OF(known);) {
        size_t size = strlen(known[i].name);
        bool is_there = !strncmp(text, known[i].name, size);
        *flags |= is_there && (writes || known[i].flag != TL_ITEM_CREATE) ? known[i].flag : 0;
        text += is_there ? size : 0;
        i = is_there ? 0 : i + 1;
    }
    return text[0] == ':' && text[1] ? text + 1 : NULL;
}

/* A row's text, to free. NIXL's AWS SDK drops leading and repeated slashes, which vLLM's keys
 * have. */
static nx_status copy_key(const struct storage *storage, nx_text text, char **key)
{
    if (storage->holds_files) /* a path ends at a zero byte, as the kernel reads it */
        text.size = strnlen(text.bytes, text.size);
    TRY(text_copy(text, key));
    char *end = *key;
    for (const char *next = *key; storage->is_s3 && *next; next++) {
        if (*next != '/' || (end > *key && end[-1] != '/'))
            *end++ = *next;
    }
    if (storage->is_s3)
        *end = '\0';
    return NX_SUCCESS;
}

static int as_descriptor(uint64_t id)
{
    return id <= INT_MAX ? (int)id : INT_MAX;
}

/* What a row binds its id to, to free. The name of a descriptor tells it from an earlier one of
 * that number, which was closed while registered. */
static nx_status name_row(const struct storage *storage, uint64_t id, nx_text text, char **name)
{
    char made[128];
    TRY(copy_key(storage, text, name));
    if (storage->holds_files ? parse_path(*name, &(uint32_t){0}) != NULL : **name)
        return NX_SUCCESS;
    free(*name);
    struct stat file = {0};
    if (storage->holds_files && !fstat(as_descriptor(id), &file))
        snprintf(made, sizeof made, DESCRIPTOR "%ju %ju %d", (uintmax_t)file.st_dev,
                 (uintmax_t)file.st_ino, fcntl(as_descriptor(id), F_GETFL) & FIXED_FLAGS);
    else
        snprintf(made, sizeof made, "%s%" PRIu64, storage->holds_files ? DESCRIPTOR : "", id);
    return (*name = strdup(made)) ? NX_SUCCESS : OUT_OF_MEMORY();
}

static nx_status open_file(const struct storage *storage, uint64_t id, const char *name,
                           tl_region_id *region)
{
    uint32_t flags;
    tl_region_info info;
    const char *path = parse_path(name, &flags);
    TRY(outcome_as(NX_ERR_BACKEND, path ? tl_store_register(storage->store, path, flags, ANY_SIZE,
                                                            &info, sizeof info)
                                        : tl_store_register_fd(storage->store, as_descriptor(id),
                                                               ANY_SIZE, &info, sizeof info)));
    *region = info.id;
    return NX_SUCCESS;
}

/* Takes a list of bindings that nothing refers to any more. */
static void close_items(const struct storage *storage, struct binding *unbound)
{
    for (struct binding *next; unbound; unbound = next) {
        next = unbound->next;
        for (const struct item *item = unbound->items; item; item = item->hh.next)
            tl_store_deregister(storage->store, item->region);
        binding_free(unbound);
    }
}

/* A file is opened now, so that a missing one fails now. Until then its binding has no item. */
static nx_status open_if_new(struct storage *storage, uint64_t id, struct binding *binding)
{
    pthread_mutex_lock(&storage->lock);
    bool is_open = binding->items;
    pthread_mutex_unlock(&storage->lock);
    tl_region_id region;
    if (is_open || !storage->holds_files)
        return NX_SUCCESS;
    TRY(open_file(storage, id, binding->name, &region));
    pthread_mutex_lock(&storage->lock);
    is_open = binding->items;
    bool is_kept = !is_open && binding_add_item(binding, ANY_SIZE, region);
    pthread_mutex_unlock(&storage->lock);
    if (!is_kept)
        tl_store_deregister(storage->store, region);
    return is_open || is_kept ? NX_SUCCESS : OUT_OF_MEMORY();
}

static nx_status add_row(struct storage *storage, const nx_descs *descs, size_t row,
                         struct range **range)
{
    const nx_desc *desc = desc_at(descs, row);
    char *name;
    TRY(name_row(storage, desc->device, text_at(descs, row), &name));
    pthread_mutex_lock(&storage->lock);
    *range = bindings_add(&storage->ids, desc, name);
    pthread_mutex_unlock(&storage->lock);
    free(name);
    return *range ? open_if_new(storage, desc->device, (*range)->binding) : OUT_OF_MEMORY();
}

/* Each range is pending until the whole list is in, so that no other thread can remove it. */
nx_status storage_add(struct storage *storage, const nx_descs *descs)
{
    struct range **ranges = (struct range **)calloc(descs->count + 1, sizeof(struct range *));
    if (!ranges)
        return OUT_OF_MEMORY();
    nx_status status = NX_SUCCESS;
    for (size_t row = 0; !status && row < descs->count; row++)
        status = add_row(storage, descs, row, &ranges[row]);
    struct binding *unbound = NULL;
    pthread_mutex_lock(&storage->lock);
    for (size_t row = 0; ranges[row]; row++) {
        if (status)
            bindings_drop(&storage->ids, ranges[row], &unbound);
        else
            ranges[row]->pending--;
    }
    pthread_mutex_unlock(&storage->lock);
    close_items(storage, unbound);
    free((void *)ranges);
    return status;
}

/* NIXL ignores a row's text here. For us it picks among several names; else the oldest goes. */
static nx_status claim_row(struct storage *storage, const nx_descs *descs, size_t row,
                           struct range **range)
{
    const nx_desc *desc = desc_at(descs, row);
    nx_text text = text_at(descs, row);
    char *name;
    TRY(copy_key(storage, (nx_text){text.bytes, strnlen(text.bytes, text.size)}, &name));
    *range = bindings_claim(storage->ids, desc, name);
    free(name);
    return *range ? NX_SUCCESS
                  : REFUSE(NX_ERR_NOT_FOUND,
                           "%" PRIu64 " bytes at %" PRIu64 " of id %" PRIu64 " are not registered",
                           desc->length, desc->address, desc->device);
}

nx_status storage_remove(struct storage *storage, const nx_descs *descs)
{
    struct range **ranges = (struct range **)calloc(descs->count + 1, sizeof(struct range *));
    if (!ranges)
        return OUT_OF_MEMORY();
    nx_status status = NX_SUCCESS;
    struct binding *unbound = NULL;
    pthread_mutex_lock(&storage->lock);
    for (size_t row = 0; !status && row < descs->count; row++)
        status = claim_row(storage, descs, row, &ranges[row]);
    for (size_t row = 0; ranges[row]; row++) {
        if (status)
            ranges[row]->pending--;
        else
            bindings_drop(&storage->ids, ranges[row], &unbound);
    }
    pthread_mutex_unlock(&storage->lock);
    close_items(storage, unbound);
    free((void *)ranges);
    return status;
}

/* A descriptor's number stands for the file that it was last registered with. */
static nx_status find_binding(const struct storage *storage, uint64_t id, struct binding **latest)
{
    struct binding *first = bindings_of(storage->ids, id);
    *latest = first ? first->prev : NULL;
    for (const struct binding *each = first; each && first->next; each = each->next) {
        if (!storage->holds_files || strncmp(each->name, DESCRIPTOR, strlen(DESCRIPTOR)) != 0)
            return REFUSE(NX_ERR_INVALID_PARAM,
                          "id %" PRIu64 " is registered for both '%s' and '%s'", id, first->name,
                          first->next->name);
    }
    return NX_SUCCESS;
}

/* Where a row's last block ends, or UINT64_MAX past that. */
static uint64_t end_of(const nx_descs *descs, size_t row)
{
    const uint64_t *fields = (const uint64_t *)desc_at(descs, row);
    uint64_t end = 0;
    bool overflows = (descs->is_strided && fields[4] &&
                      __builtin_mul_overflow(fields[3], fields[4] - 1, &end)) ||
                     __builtin_add_overflow(end, fields[0], &end) ||
                     __builtin_add_overflow(end, fields[1], &end);
    return overflows ? UINT64_MAX : end;
}

/* An object is written whole, so its item ends where the list's last range in it ends. */
static nx_status check_rows(const struct storage *storage, const nx_descs *descs,
                            struct binding **bindings)
{
    for (size_t row = 0; row < descs->count; row++) {
        const nx_desc *desc = desc_at(descs, row);
        uint64_t end = end_of(descs, row);
        if (row && desc->device == desc_at(descs, row - 1)->device)
            bindings[row] = bindings[row - 1];
        else
            TRY(find_binding(storage, desc->device, &bindings[row]));
        if (!bindings[row] || !binding_covers(bindings[row], desc->address, end))
            return REFUSE(NX_ERR_NOT_FOUND,
                          "bytes %" PRIu64 " to %" PRIu64 " of id %" PRIu64
                          " are not within one registration",
                          desc->address, end, desc->device);
        bindings[row]->list_end = 0;
    }
    for (size_t row = 0; row < descs->count; row++)
        bindings[row]->list_end =
            storage->holds_files ? ANY_SIZE : MAX(bindings[row]->list_end, end_of(descs, row));
    return NX_SUCCESS;
}

static nx_status find_item(const struct storage *storage, struct binding *binding,
                           tl_region_id *region)
{
    if ((*region = binding_item(binding, binding->list_end)))
        return NX_SUCCESS;
    if (storage->holds_files)
        return REFUSE(NX_ERR_NOT_FOUND, "'%s' is still being registered", binding->name);
    tl_region_info info;
    TRY(outcome(tl_store_register(storage->store, binding->name, TL_ITEM_WRITE,
                                  (int64_t)MIN(binding->list_end, ANY_SIZE), &info, sizeof info)));
    if (binding_add_item(binding, binding->list_end, *region = info.id))
        return NX_SUCCESS;
    tl_store_deregister(storage->store, info.id);
    return OUT_OF_MEMORY();
}

nx_status storage_layout(struct storage *storage, const nx_descs *descs, tl_layout **layout)
{
    tl_region_id *regions = calloc(descs->count + 1, sizeof *regions + sizeof(struct binding *));
    if (!regions)
        return OUT_OF_MEMORY();
    struct binding **bindings = (struct binding **)(regions + descs->count);
    pthread_mutex_lock(&storage->lock);
    nx_status status = check_rows(storage, descs, bindings);
    for (size_t row = 0; !status && row < descs->count; row++) {
        if (row && bindings[row] == bindings[row - 1])
            regions[row] = regions[row - 1];
        else
            status = find_item(storage, bindings[row], &regions[row]);
    }
    pthread_mutex_unlock(&storage->lock);
    status = status ?: outcome(descs_to_layout(descs, storage->store, regions, layout));
    free(regions);
    return status;
}

static void add_fact(nx_item *item, const char *name, intmax_t value)
{
    item->exists = true;
    item->facts[item->count].name = name;
    snprintf(item->facts[item->count++].value, sizeof item->facts->value, "%jd", value);
}

static void describe(const struct storage *storage, const char *name, int64_t size, nx_item *item)
{
    struct stat file;
    *item = (nx_item){0};
    if (!storage->holds_files && size >= 0) {
        add_fact(item, "size", size);
    } else if (storage->holds_files && !stat(name, &file)) {
        add_fact(item, "size", size > 0 ? size : file.st_size); /* a block device's is not there */
        add_fact(item, "mode", file.st_mode);
        add_fact(item, "mtime", file.st_mtime);
    }
}

nx_status storage_query(struct storage *storage, const nx_descs *descs, nx_item *items)
{
    size_t count = descs->count;
    int64_t *sizes = calloc(count + 1, sizeof *sizes + 2 * sizeof(char *));
    if (!sizes)
        return OUT_OF_MEMORY();
    char **keys = (char **)(sizes + count);
    const char **names = (const char **)(keys + count);
    nx_status status = NX_SUCCESS;
    for (size_t row = 0; !status && row < count; row++) {
        if (!(status = copy_key(storage, text_at(descs, row), &keys[row])))
            names[row] =
                (storage->holds_files ? parse_path(keys[row], &(uint32_t){0}) : NULL) ?: keys[row];
    }
    if (!status)
        status = outcome_as(NX_ERR_BACKEND, tl_store_query(storage->store, names, count, sizes));
    for (size_t row = 0; !status && row < count; row++)
        describe(storage, names[row], sizes[row], &items[row]);
    for (size_t row = 0; row < count; row++)
        free(keys[row]);
    free(sizes);
    return status;
}
