/* The S3, Azure and etcd clients, against a server on loopback that answers with the input.
 *
 * After one byte that picks the client and its call, the input is replies with a zero between them.
 * A reply is a byte that picks its status, lines of headers, an empty line, and its body.
 */
#include "fuzz.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <towline/directory.h>
#include <unistd.h>

#define PART (5 * MIB)
#define DEADLINE (20 * MILLISECOND) /* which cuts retries short */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct reader replies = {(const uint8_t *)""};

static size_t next_reply(char *text, size_t capacity)
{
    static const int statuses[] = {200, 206, 201, 204, 404, 400, 403, 416, 301, 401, 409, 503};
    pthread_mutex_lock(&lock);
    int status = replies.left ? statuses[read_u8(&replies) % COUNT_OF(statuses)] : 403;
    const char *start = replies.left ? (const char *)replies.next : "";
    size_t size = strnlen(start, MIN(replies.left, capacity / 2));
    const char *gap = memmem(start, size, "\n\n", 2), *body = gap ? gap + 2 : start;
    int body_size = (int)(start + size - body), head_size = gap ? (int)(gap + 1 - start) : 0;
    int length = snprintf(text, capacity, "HTTP/1.1 %d X\r\nContent-Length: %d\r\n%.*s\r\n%.*s",
                          status, body_size, head_size, start, body_size, body);
    read_part(&replies, size + 1);
    pthread_mutex_unlock(&lock);
    return (size_t)length;
}

static void *converse(void *argument)
{
    int socket = (int)(intptr_t)argument;
    FILE *requests = fdopen(socket, "r");
    char text[16 * KIB];
    require(requests);
    for (size_t body = 0; fgets(text, sizeof text, requests);) {
        if (!strncasecmp(text, "Content-Length:", 15))
            body = strtoul(text + 15, NULL, 10);
        if (strcmp(text, "\r\n") != 0)
            continue;
        while (body && getc(requests) != EOF)
            body--;
        if (body)
            break;
        send(socket, text, next_reply(text, sizeof text), MSG_NOSIGNAL);
    }
    fclose(requests);
    return NULL;
}

static void *serve(void *argument)
{
    for (pthread_t thread;; pthread_detach(thread)) {
        intptr_t socket = accept((int)(intptr_t)argument, NULL, NULL);
        require(socket >= 0 && !pthread_create(&thread, NULL, converse, (void *)socket));
    }
    return NULL;
}

static void start_server(char *url, size_t capacity)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    intptr_t listener = socket(AF_INET, SOCK_STREAM, 0);
    pthread_t thread;
    require(listener >= 0 && !bind((int)listener, (struct sockaddr *)&address, size) &&
            !listen((int)listener, 64) &&
            !getsockname((int)listener, (struct sockaddr *)&address, &size) &&
            !pthread_create(&thread, NULL, serve, (void *)listener));
    snprintf(url, capacity, "http://127.0.0.1:%u", ntohs(address.sin_port));
}

static tl_agent *agent;
static tl_peer *stores[2];
static tl_region_id memory;
static char url[64];

static void start(void)
{
    setenv("no_proxy", "*", 1);
    start_server(url, sizeof url);
    const tl_option own[] = {{"interfaces", "lo"}, {"log", "off"}, {"stall_timeout", "30ms"}};
    const tl_option s3[] = {{"endpoint", url},   {"bucket", "bucket"},  {"access_key", "key"},
                            {"secret_key", "s"}, {"part_size", "5MiB"}, {"region", "region"}};
    const tl_option azure[] = {{"account_url", url},
                               {"account_name", "account"},
                               {"container", "things"},
                               {"account_key", "a2V5"},
                               {"part_size", "5MiB"}};
    static char bytes[PART + 1];
    assert_ok(tl_agent_create("client", own, COUNT_OF(own), &agent));
    assert_ok(tl_store_open(agent, "s3", s3, COUNT_OF(s3), &stores[0]));
    assert_ok(tl_store_open(agent, "azure", azure, COUNT_OF(azure), &stores[1]));
    assert_ok(tl_register(agent, bytes, sizeof bytes, 0, NULL, &memory));
}

static void use_store(tl_peer *store, unsigned call)
{
    tl_region_info item;
    tl_layout *sides[2];
    tl_transfer *transfer;
    if (call == 0) {
        tl_store_query(store, &(const char *){"key"}, 1, &(int64_t){0});
        return;
    }
    bool writes = call > 1;
    tl_run run = {writes ? 0 : 2, call == 3 ? PART + 1 : 4, 0, 1};
    assert_ok(tl_store_register(store, "key", writes ? TL_ITEM_WRITE : 0,
                                (int64_t)(run.start + run.size), &item, sizeof item));
    assert_ok(tl_layout_create(tl_agent_self(agent), memory, &run, 1, &sides[0]));
    assert_ok(tl_layout_create(store, item.id, &run, 1, &sides[1]));
    assert_ok(tl_transfer_create(sides[!writes], sides[writes], &transfer));
    assert_ok(tl_transfer_set_deadline(transfer, 2 * DEADLINE));
    assert_ok(tl_transfer_post(transfer));
    require(tl_transfer_wait(transfer, PATIENCE) != TL_PENDING);
    tl_transfer_release(transfer);
    tl_layout_release(sides[0]);
    tl_layout_release(sides[1]);
    assert_ok(tl_store_deregister(store, item.id));
}

static void use_etcd(unsigned call)
{
    const tl_option options[] = {{"endpoints", url}, {"user", "user"}, {"password", "word"}};
    const tl_patience patience = {DEADLINE};
    tl_directory *directory;
    tl_peer *peer = NULL;
    assert_ok(tl_directory_open(agent, options, call == 3 ? 3 : 1, &directory));
    if (call == 0)
        tl_directory_publish(directory, &patience);
    else
        (call == 1 ? tl_directory_watch : tl_directory_fetch)(directory, "a", NULL, &patience,
                                                              &peer);
    tl_peer_release(peer);
    tl_directory_close(directory);
    tl_directory_release(directory);
}

static void set_replies(struct reader input)
{
    pthread_mutex_lock(&lock);
    replies = input;
    pthread_mutex_unlock(&lock);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (!agent)
        start();
    struct reader input = {bytes, size};
    unsigned choice = read_u8(&input) % 12;
    set_replies(input);
    if (choice < 8)
        use_store(stores[choice / 4], choice % 4);
    else
        use_etcd(choice % 4);
    set_replies((struct reader){bytes});
    return 0;
}
