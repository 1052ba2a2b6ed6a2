#include "net/net.h"

#include "net/acceptor.h"
#include "net/peers.h"
#include "net/session.h"
#include "net/target.h"

void net_init(struct net *net, struct dispatcher *dispatcher)
{
    const struct options *options = &dispatcher->context->options;
    net->context = dispatcher->context;
    net->registry = dispatcher->registry;
    net->dispatcher = dispatcher;
    net->connector.ops = &connector_ops;
    net->site = (tl_site){.incarnation = net->contact.identity.incarnation,
                          .interfaces = options->interfaces ?: "",
                          .advertise = options->advertise ?: "",
                          .socket_dir = options->socket_dir ?: "",
                          .first_port = options->tcp_port.first,
                          .last_port = options->tcp_port.last};
}

void net_add_protocol(struct net *net, struct protocol *protocol)
{
    LL_APPEND(net->protocols, protocol);
    for (const struct frame_handler *handler = protocol->ops->handlers; handler->type; handler++) {
        assert(!net->handlers[handler->type]);
        net->handlers[handler->type] = handler;
    }
}

struct protocol *net_protocol(const struct net *net, const struct protocol_ops *ops)
{
    struct protocol *protocol = net->protocols;
    while (protocol->ops != ops)
        protocol = protocol->next;
    return protocol;
}

tl_status net_start(struct net *net)
{
    struct contact *contact = &net->contact;
    memcpy(contact->name, net->context->name, sizeof contact->name);
    contact->place = system_place();
    contact->started_at = clock_read(CLOCK_REALTIME);
    contact->encrypts = net->context->options.encrypt;
    return system_random(&contact->identity, sizeof contact->identity)
               ?: system_random(net->alias, sizeof net->alias)
               ?: system_random(&net->use_seed, sizeof net->use_seed)
               ?: acceptor_start(net) ?: peers_add_self(net);
}

static bool has_no_lanes(void *net)
{
    return !((struct net *)net)->lanes;
}

void net_close(struct net *net)
{
    acceptor_stop(net);
    peers_remove_all(net);
    sessions_close_all(net);
    targets_close_all(net);
    progress_sleep(&net->context->progress, has_no_lanes, net, NEVER);
}
