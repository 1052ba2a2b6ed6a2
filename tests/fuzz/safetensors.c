/* Loading a file or an index that is the input, into tensors that have guards around them. */
#include "fuzz.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <towline/weights.h>
#include <unistd.h>

#define MOST_DATA 255

static char folder[] = "/dev/shm/towline-fuzz-XXXXXX", paths[2][64];
static tl_agent *agent;
static tl_peer *store;

static void clean_up(void)
{
    tl_peer_release(store);
    tl_agent_release(agent);
    unlink(paths[0]);
    unlink(paths[1]);
    rmdir(folder);
}

static void set_up(void)
{
    require(mkdtemp(folder));
    snprintf(paths[0], sizeof *paths, "%s/f", folder);
    snprintf(paths[1], sizeof *paths, "%s/index.json", folder);
    assert_ok(tl_agent_create("loader", &(tl_option){"transports", "shm"}, 1, &agent));
    assert_ok(tl_store_open(agent, "file", NULL, 0, &store));
    atexit(clean_up);
}

/* With `has_length`, the text is a header, and `data_size` zeros follow it. */
static void write_file(const char *path, bool has_length, struct reader text, size_t data_size)
{
    static const uint8_t zeros[MOST_DATA];
    uint64_t length = htole64(text.left);
    struct iovec parts[] = {{&length, has_length * sizeof length},
                            {(void *)text.next, text.left},
                            {(void *)zeros, data_size}};
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    require(fd >= 0 && writev(fd, parts, COUNT_OF(parts)) >= 0 && !close(fd));
}

/* The first byte says what the input is, and the second how much data follows a header. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static const char sound[] =
        "{\"a\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[0,24]}}";
    if (!agent)
        set_up();
    struct reader input = {bytes, size};
    unsigned form = read_u8(&input), data_size = read_u8(&input);
    bool is_index = form % 4 == 0;
    if (is_index)
        write_file(paths[0], true, (struct reader){(const uint8_t *)sound, sizeof sound - 1}, 24);
    write_file(paths[is_index], form % 4 > 1, input, is_index ? 0 : data_size);

    void *a = allocate(sizeof(uint16_t[2][2])), *b = allocate(1);
    const tl_tensor into[] = {{"a", a, 0, TL_DTYPE_BFLOAT16, 2, (uint64_t[]){2, 2}, NULL,
                               (uint64_t[]){2, 3}, (uint64_t[]){0, 1}},
                              {"b", b, 0, TL_DTYPE_UINT8}};
    tl_pull *load;
    assert_ok(tl_pull_create_load(agent, store, paths[is_index], into, 1 + form / 4 % 2, &load));
    assert_ok(tl_pull_post(load));
    tl_status status = tl_pull_wait(load, PATIENCE);
    /* A file that passes its checks has all that the plan reads. */
    require(status != TL_PENDING && status != TL_ERR_RANGE);
    tl_pull_release(load);
    free(a);
    free(b);
    return 0;
}
