/* The parts' memory is touched only here, under the job's guard. No byte is stored before the
 * reply's headers have shown it to be the one that was asked for, of the same version of the object
 * as the bytes before it.
 */
#include "platform/vector.h"
#include "pool.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static void cursor_seek(struct cursor *cursor, const tl_extent *extent, uint64_t offset)
{
    cursor->part = extent->parts;
    for (; offset && offset >= cursor->part->iov_len; cursor->part++)
        offset -= cursor->part->iov_len;
    cursor->offset = offset;
    cursor->is_file_backed = extent->is_file_backed;
}

/* False if the file cannot back a page of the memory. */
static bool copy_file_backed(tl_job *job, char *memory, char *buffer, size_t size, bool is_download)
{
    struct iovec parts[2];
    tl_vector mapped = vector_of(parts, memory, size), plain = vector_of(parts + 1, buffer, size);
    mapped.is_file_backed = true;
    job->copy_guarded(is_download ? &mapped : &plain, is_download ? &plain : &mapped, size);
    return !mapped.has_faulted;
}

static void cursor_advance(struct cursor *cursor, size_t step)
{
    if ((cursor->offset += step) == cursor->part->iov_len) {
        cursor->part++;
        cursor->offset = 0;
    }
}

static bool copy(struct exchange *exchange, char *buffer, size_t size, bool is_download)
{
    tl_job *job = exchange->job;
    if (!job->enter(job)) {
        exchange->stop_reason = CANCELLED;
        return false;
    }
    bool is_copied = true;
    for (struct cursor *cursor = &exchange->cursor; size && is_copied;) {
        char *memory = (char *)cursor->part->iov_base + cursor->offset;
        size_t step = MIN(size, cursor->part->iov_len - cursor->offset);
        if (cursor->is_file_backed)
            is_copied = copy_file_backed(job, memory, buffer, step, is_download);
        else
            memcpy(is_download ? memory : buffer, is_download ? buffer : memory, step);
        buffer += step;
        size -= step;
        cursor_advance(cursor, step);
    }
    job->leave(job);
    if (!is_copied) {
        job->note_fault(job);
        exchange->stop_reason = CANCELLED;
    }
    return is_copied;
}

static bool sum_in_place(struct exchange *exchange, size_t size)
{
    tl_job *job = exchange->job;
    if (!job->enter(job))
        return false;
    for (struct cursor *cursor = &exchange->cursor; size;) {
        size_t step = MIN(size, cursor->part->iov_len - cursor->offset);
        checksum_update(&exchange->checksum, (char *)cursor->part->iov_base + cursor->offset, step);
        size -= step;
        cursor_advance(cursor, step);
    }
    job->leave(job);
    return true;
}

bool exchange_sum_upload(tl_job *job, struct request *request)
{
    const tl_extent *extent = request->upload;
    struct exchange exchange = {job, .checksum = {CRC32C}};
    char buffer[32 * KIB]; /* only the kernel may touch memory that maps a file */
    cursor_seek(&exchange.cursor, extent, 0);
    for (uint64_t left = extent->size, step; left; left -= step) {
        step = MIN(left, extent->is_file_backed ? sizeof buffer : MIB);
        if (!(extent->is_file_backed ? copy(&exchange, buffer, step, false)
                                     : sum_in_place(&exchange, step)))
            return false;
        if (extent->is_file_backed)
            checksum_update(&exchange.checksum, buffer, step);
    }
    checksum_format(&exchange.checksum, request->upload_checksum);
    request->checksum.value = request->upload_checksum;
    return true;
}

static size_t send_body(char *buffer, size_t unit, size_t count, void *context)
{
    struct exchange *exchange = context;
    const struct request *request = exchange->request;
    if (!request)
        return 0;
    size_t size = MIN(unit * count, request_body_size(request) - exchange->sent);
    if (request->xml)
        memcpy(buffer, request->xml + exchange->sent, size);
    else if (size && !copy(exchange, buffer, size, false))
        return CURL_READFUNC_ABORT;
    exchange->sent += size;
    exchange->events++;
    return size;
}

/* libcurl starts again by itself when a kept connection turns out to be dead. */
static int rewind_body(void *context, curl_off_t offset, int origin)
{
    struct exchange *exchange = context;
    if (!exchange->request || offset || origin != SEEK_SET)
        return CURL_SEEKFUNC_FAIL;
    exchange->sent = 0;
    if (exchange->request->upload)
        cursor_seek(&exchange->cursor, exchange->request->upload, 0);
    return CURL_SEEKFUNC_OK;
}

void reply_clear(struct reply *reply)
{
    memset(reply, 0, offsetof(struct reply, text) + 1);
    reply->length = reply->first = reply->last = reply->total = -1;
}

/* Takes a number and the character after it, or gives -1. */
static int64_t take_number(const char **text, char end)
{
    size_t digits = strspn(*text, "0123456789");
    if (!digits || digits > 18 || (*text)[digits] != end)
        return -1;
    int64_t number = strtoll(*text, NULL, 10);
    *text += digits + (end ? 1 : 0);
    return number;
}

static void keep(char *field, size_t capacity, const char *value, const char *allowed)
{
    if (strlen(value) < capacity && is_made_of(value, allowed))
        memcpy(field, value, strlen(value) + 1);
}

static void note_header(struct reply *reply, const char *name, const char *value)
{
    if (!strcasecmp(name, "content-length")) {
        reply->length = take_number(&value, '\0');
    } else if (!strcasecmp(name, "content-range") && !strncasecmp(value, "bytes ", 6)) {
        value += 6;
        reply->first = take_number(&value, '-');
        reply->last = take_number(&value, '/');
        reply->total = take_number(&value, '\0');
    } else if (!strcasecmp(name, "etag")) {
        keep(reply->tag, sizeof reply->tag, value, "\"'-_.:/+=~!#$%()*,;@");
    } else if (!strcasecmp(name, "x-ms-error-code") || !strcasecmp(name, "x-minio-error-code")) {
        keep(reply->code, sizeof reply->code, value, ".");
    } else if (!strcasecmp(name, "x-amz-bucket-region")) {
        keep(reply->region, sizeof reply->region, value, "-_.");
    } else if (!strcasecmp(name, "x-amz-meta-towline-draft")) {
        keep(reply->draft_id, sizeof reply->draft_id, value, "");
    } else if (!strcasecmp(name, "date") && reply->status >= 400) {
        reply->date = MAX(curl_getdate(value, NULL), 0);
    } else if (checksum_kind_of(name, value)) {
        reply->checksum_kind = checksum_kind_of(name, value);
        keep(reply->checksum, sizeof reply->checksum, value, "+/=");
    }
}

static size_t receive_header(char *data, size_t unit, size_t count, void *context)
{
    struct exchange *exchange = context;
    size_t size = unit * count;
    char line[2 * MAX_TAG];
    /* Trailers must not change what has been checked. */
    if (!exchange->request || exchange->is_range_checked)
        return size;
    size_t length = MIN(size, sizeof line - 1);
    memcpy(line, data, length);
    while (length && strchr(" \t\r\n", line[length - 1]))
        length--;
    line[length] = '\0';
    char *colon = strchr(line, ':');
    if (!strncmp(line, "HTTP/", 5)) {
        reply_clear(exchange->reply);
        exchange->reply->status = strtol(line + strcspn(line, " "), NULL, 10);
        exchange->events += exchange->reply->status >= 200;
    } else if (colon) {
        *colon = '\0';
        note_header(exchange->reply, line, colon + 1 + strspn(colon + 1, " \t"));
    }
    return size;
}

static bool check_range(struct exchange *exchange)
{
    const struct request *request = exchange->request;
    const struct reply *reply = exchange->reply;
    int64_t first = (int64_t)(request->download->offset + request->downloaded);
    int64_t end = (int64_t)(request->download->offset + request->download->size);
    exchange->is_range_checked = true;
    if (*request->if_match && strcmp(request->if_match, reply->tag) != 0)
        return false;
    /* Some servers state the whole object's checksum beside any range of it. */
    if (request->checksum.name && first == 0 && (reply->status == 200 || reply->total == end))
        exchange->checksum.kind = reply->checksum_kind;
    if (reply->status == 200)
        return first == 0 && reply->length == end;
    return reply->status == 206 && reply->first == first && reply->last == end - 1 &&
           (reply->length < 0 || reply->length == end - first);
}

static bool store_object_bytes(struct exchange *exchange, char *data, size_t size)
{
    struct request *request = exchange->request;
    if ((!exchange->is_range_checked && !check_range(exchange)) ||
        size > request->download->size - request->downloaded) {
        exchange->stop_reason = WRONG_RANGE;
        return false;
    }
    if (!copy(exchange, data, size, true))
        return false;
    checksum_update(&exchange->checksum, data, size);
    request->downloaded += size;
    exchange->events++;
    return true;
}

static bool store_text(struct exchange *exchange, const char *data, size_t size)
{
    struct reply *reply = exchange->reply;
    tl_job *job = exchange->job;
    /* S3 sends space while it joins the parts, which may take minutes and is no stall. */
    if (reply_is_success(reply) && job && job->enter(job))
        job->leave(job);
    exchange->events++;
    for (size_t i = 0; i < size; i++) {
        char *end = reply->text + reply->text_length;
        if (strchr(" \t\r\n", data[i]) && (end == reply->text || end[-1] == '>'))
            continue;
        if (reply->text_length == sizeof reply->text - 1)
            return false;
        end[0] = data[i];
        end[1] = '\0';
        reply->text_length++;
    }
    return true;
}

static size_t receive_body(char *data, size_t unit, size_t count, void *context)
{
    struct exchange *exchange = context;
    size_t size = unit * count;
    if (!exchange->request)
        return size;
    bool is_object = exchange->request->download && reply_is_success(exchange->reply);
    return (is_object ? store_object_bytes(exchange, data, size) : store_text(exchange, data, size))
               ? size
               : 0;
}

void exchange_attach(struct exchange *exchange, CURL *easy)
{
    const struct request *request = exchange->request;
    reply_clear(exchange->reply);
    if (request->upload)
        cursor_seek(&exchange->cursor, request->upload, 0);
    if (request->download)
        cursor_seek(&exchange->cursor, request->download, request->downloaded);
    curl_easy_setopt(easy, CURLOPT_READFUNCTION, send_body);
    curl_easy_setopt(easy, CURLOPT_READDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, rewind_body);
    curl_easy_setopt(easy, CURLOPT_SEEKDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
}

enum outcome exchange_finish_download(struct exchange *exchange)
{
    if (!exchange->is_range_checked && !check_range(exchange))
        return WRONG_RANGE;
    if (exchange->request->downloaded != exchange->request->download->size)
        return BROKEN;
    if (!exchange->checksum.kind)
        return ANSWERED;
    char actual[CHECKSUM_TEXT_SIZE];
    checksum_format(&exchange->checksum, actual);
    return strcmp(actual, exchange->reply->checksum) ? CORRUPT : ANSWERED;
}
