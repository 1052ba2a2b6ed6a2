#include "support/address.h"

struct address address_of(const char *host, uint16_t port)
{
    struct address address = {0};
    snprintf(address.text, sizeof address.text, "%s:%u", host, port);
    return address;
}

struct listening {
    struct address address;
    uint16_t port;
};

static void start_listening(struct node *node, void *argument)
{
    struct listening *listening = argument;
    assert_ok(tl_agent_listen(node->agent, listening->address.text, &listening->port));
}

uint16_t child_listen(struct child *child, const char *address)
{
    struct listening listening = {0};
    snprintf(listening.address.text, sizeof listening.address.text, "%s", address);
    CALL(child, start_listening, &listening);
    require(listening.port);
    return listening.port;
}

void need_tls(void)
{
#ifndef HAS_TLS_PLUGIN
    skip_because("this build has no tls plugin, for lack of OpenSSL");
#endif
}

static void use_announced(struct node *node, void *config)
{
    tl_peer *announced;
    assert_ok(tl_peer_find(node->agent, ((struct config *)config)->name, &announced));
    assert_works(node, announced);
    tl_peer_release(announced);
}

void assert_meets(struct node *node, struct child *listening, struct address address)
{
    tl_peer *fetched;
    assert_ok(tl_peer_fetch(node->agent, address.text, PATIENTLY, &fetched));
    assert_string_equal(tl_peer_name(fetched), listening->node.config.name);
    assert_works(node, fetched);
    tl_peer_release(fetched);
    assert_int_equal(child_info(listening).peers, 0);
    assert_ok(tl_agent_announce(node->agent, address.text, PATIENTLY));
    struct config config = node->config;
    CALL(listening, use_announced, &config);
    assert_ok(tl_agent_withdraw(node->agent, address.text, PATIENTLY));
    assert_int_equal(child_info(listening).peers, 0);
}

void assert_refused(tl_agent *agent, struct address address, tl_status status, const char *words)
{
    tl_peer *fetched;
    assert_fails(tl_peer_fetch(agent, address.text, PATIENTLY, &fetched), status, words);
    assert_contains(tl_last_error(), address.text);
    assert_fails(tl_agent_announce(agent, address.text, PATIENTLY), status, words);
    assert_fails(tl_agent_withdraw(agent, address.text, PATIENTLY), status, words);
}
