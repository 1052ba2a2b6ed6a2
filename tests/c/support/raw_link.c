#include "support/raw_link.h"

#include "platform/address.h"
#include "platform/vector.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

static size_t transport_index(void)
{
    size_t index = 0;
    while (strcmp(known_transports[index]->name, setup->transport) != 0)
        index++;
    return index;
}

static tl_route route_to(const struct contact *contact)
{
    size_t index = transport_index(), count;
    tl_remote remote = {contact->identity.incarnation, TL_SAME_NETWORK,
                        contact->addresses[index].bytes, contact->addresses[index].size};
    tl_route *routes = NULL;
    assert_ok(known_transports[index]->find_routes(&(tl_site){.socket_dir = ""}, &remote, &routes,
                                                   &count));
    tl_route first = routes[0];
    free(routes);
    return first;
}

static void receive_greeting(int socket, uint8_t *into, size_t size)
{
    require(is_readable(socket, PATIENCE));
    require(recv(socket, into, size, MSG_WAITALL) == (ssize_t)size);
}

struct raw_link raw_connect(const struct contact *target)
{
    tl_route route = route_to(target);
    int fd = socket(route.address.ss_family, route.socket_type | SOCK_CLOEXEC, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&route.address, route.address_size) == 0);
    return (struct raw_link){known_transports[transport_index()], .socket = fd};
}

void raw_greet(const struct raw_link *link, const struct contact *target, uint8_t lane)
{
    struct hello hello = {.attempt = 1, .lane = lane, .name = "raw"};
    memcpy(hello.target, target->identity.incarnation, sizeof hello.target);
    memcpy(hello.client_token, target->identity.client_token, sizeof hello.client_token);
    fill_pattern(hello.dialler, sizeof hello.dialler, random_next());
    uint8_t bytes[HELLO_SIZE];
    hello_encode(bytes, &hello);
    require(send(link->socket, bytes, sizeof bytes, MSG_NOSIGNAL) == sizeof bytes);
    struct welcome welcome;
    receive_greeting(link->socket, bytes, WELCOME_SIZE);
    require(welcome_decode(bytes, &welcome) && welcome.answer == ANSWER_WELCOME);
}

struct raw_link raw_dial(const struct contact *target, uint8_t lane)
{
    struct raw_link link = raw_connect(target);
    raw_greet(&link, target, lane);
    return link;
}

int raw_listen(const struct contact *closed)
{
    tl_route route = route_to(closed);
    int listener = address_listen(&route.address, route.address_size, route.socket_type);
    require(listener >= 0);
    return listener;
}

struct raw_link raw_accept(int listener)
{
    require(is_readable(listener, PATIENCE));
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    uint8_t bytes[HELLO_SIZE];
    receive_greeting(fd, bytes, sizeof bytes);
    return (struct raw_link){known_transports[transport_index()], .socket = fd};
}

void raw_welcome(const struct raw_link *link, const struct contact *closed)
{
    struct welcome welcome = {ANSWER_WELCOME};
    memcpy(welcome.server_token, closed->identity.server_token, sizeof welcome.server_token);
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &welcome);
    require(send(link->socket, bytes, sizeof bytes, MSG_NOSIGNAL) == sizeof bytes);
}

void raw_open_stream(struct raw_link *link, bool dialled)
{
    assert_ok(link->transport->open(link->socket, dialled, &link->stream));
}

void raw_close(struct raw_link *link)
{
    if (link->stream)
        link->transport->close(link->stream);
    close(link->socket);
}

static bool receive_some(struct raw_link *link, tl_vector *into)
{
    link->transport->wake(link->stream, EPOLLIN | EPOLLOUT);
    link->is_lost |= link->transport->receive(link->stream, into) != TL_OK;
    link->transport->flush(link->stream);
    return !into->bytes || link->is_lost;
}

static bool send_some(struct raw_link *link, tl_vector *from)
{
    link->transport->wake(link->stream, EPOLLIN | EPOLLOUT);
    link->transport->send(link->stream, from);
    link->transport->flush(link->stream);
    if (!from->bytes)
        return true;
    static char dropped[256 * KIB];
    struct iovec part;
    tl_vector into = vector_of(&part, dropped, sizeof dropped);
    receive_some(link, &into);
    return false;
}

void raw_send(struct raw_link *link, const void *bytes, size_t size)
{
    struct iovec part;
    tl_vector from = vector_of(&part, bytes, size);
    assert_eventually(send_some(link, &from));
}

void raw_send_header(struct raw_link *link, struct frame header)
{
    uint8_t bytes[HEADER_SIZE];
    frame_encode(bytes, &header);
    raw_send(link, bytes, sizeof bytes);
}

void raw_send_frame(struct raw_link *link, const struct raw_frame *frame)
{
    raw_send_header(link, frame->header);
    raw_send(link, frame->body, frame->header.body_size);
}

void raw_receive(struct raw_link *link, void *into, size_t size)
{
    struct iovec part;
    tl_vector vector = vector_of(&part, into, size);
    assert_eventually(receive_some(link, &vector));
    require(!vector.bytes);
}

struct frame raw_receive_frame(struct raw_link *link)
{
    struct raw_frame frame;
    raw_receive(link, frame.body, HEADER_SIZE);
    require(frame_decode(frame.body, &frame.header));
    raw_receive(link, frame.body, frame.header.body_size);
    return frame.header;
}

void raw_add_piece(struct raw_frame *frame, struct piece piece)
{
    uint8_t *next = frame->body + frame->header.body_size;
    pieces_encode(&next, &(struct pieces){1, piece.size, {piece}});
    frame->header.body_size = (uint32_t)(next - frame->body);
}

void assert_hung_up(struct raw_link *link)
{
    struct pollfd end = {.fd = link->socket, .events = POLLRDHUP};
    require(TEMP_FAILURE_RETRY(poll(&end, 1, (int)(PATIENCE / MILLISECOND))) == 1);
    raw_close(link);
}
