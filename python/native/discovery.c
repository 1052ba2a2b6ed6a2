/* The agent's calls that exchange metadata by address. */
#include "native.h"

PyObject *discovery_listen(PyObject *agent, PyObject *args)
{
    const char *address;
    if (!PyArg_ParseTuple(args, "s", &address))
        return NULL;
    uint16_t port;
    tl_status status = WITHOUT_GIL(tl_agent_listen(HANDLE(agent)->as_agent, address, &port));
    return status ? raise_status(status) : PyLong_FromLong(port);
}

PyObject *discovery_fetch(PyObject *agent, PyObject *args)
{
    const char *address;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "sO&", &address, parse_patience, &patience))
        return NULL;
    tl_peer *peer;
    tl_status status =
        WITHOUT_GIL(tl_peer_fetch(HANDLE(agent)->as_agent, address, &patience, &peer));
    return status ? raise_status(status) : peer_wrap(agent, peer);
}

PyObject *discovery_announce(PyObject *agent, PyObject *args)
{
    const char *address;
    struct region_ids regions;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "sO&O&", &address, parse_region_ids, &regions, parse_patience,
                          &patience))
        return NULL;
    tl_agent *own = HANDLE(agent)->as_agent;
    return none_or_raise(WITHOUT_GIL(
        regions.ids ? tl_agent_announce_partial(own, address, regions.ids, regions.count, &patience)
                    : tl_agent_announce(own, address, &patience)));
}

PyObject *discovery_withdraw(PyObject *agent, PyObject *args)
{
    const char *address;
    tl_patience patience;
    if (!PyArg_ParseTuple(args, "sO&", &address, parse_patience, &patience))
        return NULL;
    return none_or_raise(
        WITHOUT_GIL(tl_agent_withdraw(HANDLE(agent)->as_agent, address, &patience)));
}
