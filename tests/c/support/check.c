#include "support/check.h"

#include "platform/pages.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

/* A prime, so that a block that lands in the wrong place does not match by accident. */
#define PATTERN_PERIOD 16381

static _Thread_local uint64_t random_state;

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s\n", file, line, message);
    _fail(file, line);
    abort();
}

void check_status(const char *file, int line, const char *call, tl_status actual,
                  tl_status expected, const char *words)
{
    if (actual != expected)
        fail_at(file, line, "%s gave %s, not %s: %s", call, tl_status_name(actual),
                tl_status_name(expected), actual < 0 ? tl_last_error() : "no error");
    if (words)
        check_contains(file, line, tl_last_error(), words);
}

void check_contains(const char *file, int line, const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_at(file, line, "\"%s\" does not say \"%s\"", text, words);
}

void check_bytes(const char *file, int line, const void *actual, const void *expected, size_t size)
{
    if (!size || memcmp(actual, expected, size) == 0)
        return;
    const uint8_t *ours = actual, *theirs = expected;
    size_t at = 0;
    while (at < size - 1 && ours[at] == theirs[at])
        at++;
    fail_at(file, line, "byte %zu of %zu is %#x, not %#x", at, size, ours[at], theirs[at]);
}

void skip_because(const char *reason)
{
    print_message("skipped: %s\n", reason);
    skip();
}

void skip_if_mappings_are_unlisted(void)
{
    if (getenv("QEMU_PAGESIZE") && page_size() > 4 * KIB)
        skip_because("with large pages, qemu-user leaves mappings out of /proc/self/maps");
}

void pause_for(int64_t duration)
{
    struct timespec time = clock_timespec(duration);
    nanosleep(&time, NULL);
}

bool is_readable(int fd, int64_t timeout)
{
    struct pollfd input = {.fd = fd, .events = POLLIN};
    /* libFuzzer's alarm interrupts it. */
    return TEMP_FAILURE_RETRY(poll(&input, 1, (int)(timeout / MILLISECOND))) == 1;
}

void *allocate(size_t size)
{
    void *memory = calloc(MAX(size, 1), 1);
    require(memory);
    return memory;
}

static uint64_t step(uint64_t *state)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
}

void random_seed(uint64_t seed)
{
    random_state = seed;
}

uint64_t random_next(void)
{
    return step(&random_state);
}

uint64_t random_below(uint64_t limit)
{
    require(limit > 0);
    return random_next() % limit;
}

void random_order(uint32_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t other = random_below(i + 1);
        numbers[i] = other < i ? numbers[other] : 0;
        numbers[other] = (uint32_t)i;
    }
}

void fill_pattern(void *bytes, size_t size, uint64_t seed)
{
    uint64_t period[PATTERN_PERIOD / 8 + 1];
    for (size_t i = 0; i <= MIN(size, PATTERN_PERIOD) / 8; i++)
        period[i] = step(&seed);
    for (size_t done = 0; done < size; done += PATTERN_PERIOD)
        memcpy((char *)bytes + done, period, MIN(size - done, PATTERN_PERIOD));
}
