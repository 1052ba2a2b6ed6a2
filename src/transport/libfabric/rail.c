#include "platform/util.h"
#include "transport/libfabric/fabric.h"

#include <netinet/in.h>
#include <rdma/fi_endpoint.h>
#include <string.h>
#include <sys/epoll.h>

#define COMPLETIONS 8192

static int get_info(const char *provider, uint64_t capabilities, struct fi_info **offers)
{
    struct fi_info *hints = fabric.fi_dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = capabilities;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    hints->fabric_attr->prov_name = strdup(provider);
    /* From version 1.18 of the interface, EFA uses the NIC's own reads and writes unasked. */
    int result = hints->fabric_attr->prov_name
                     ? fabric.fi_getinfo(MIN(fabric.fi_version(), FI_VERSION(1, 18)), NULL, NULL, 0,
                                         hints, offers)
                     : -FI_ENOMEM;
    fabric.fi_freeinfo(hints);
    return result;
}

tl_status provider_get_info(tl_nic_kind kind, struct fi_info **offers)
{
    static const char *const providers[] = {"verbs;ofi_rxm", "efa", "tcp"};
    uint64_t needed =
        FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_REMOTE_COMM;
    if (kind != TL_NIC_TCP && get_info(providers[kind], needed | FI_HMEM, offers) == 0)
        return TL_OK;
    int result = get_info(providers[kind], needed, offers);
    if (result)
        return FAIL(TL_ERR_UNSUPPORTED, "its provider '%s' offers nothing: %s", providers[kind],
                    fabric.fi_strerror(-result));
    return TL_OK;
}

/* EFA names its domains "DEVICE-rdm". */
static bool is_on(const struct fi_info *offer, const tl_nic *nic)
{
    size_t length = strlen(nic->name);
    const char *domain = offer->domain_attr->name;
    return !strncmp(domain, nic->name, length) &&
           !strcmp(domain + length, nic->kind == TL_NIC_EFA ? "-rdm" : "");
}

/* Both ends must come to the same family, and a link-local address means nothing elsewhere. */
static int address_rank(const struct fi_info *offer)
{
    const struct sockaddr_in6 *address = offer->src_addr;
    if (offer->addr_format == FI_SOCKADDR_IN6 && address)
        return IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr) ? 0 : 2;
    return offer->addr_format == FI_SOCKADDR_IN ? 3 : 1;
}

tl_status rail_open(struct rail *rail, const struct fi_info *offers, const tl_nic *nic, int epoll)
{
    *rail = (struct rail){.epoll = epoll};
    const struct fi_info *best = NULL;
    for (const struct fi_info *offer = offers; offer; offer = offer->next) {
        if (is_on(offer, nic) && (!best || address_rank(offer) > address_rank(best)))
            best = offer;
    }
    if (!best)
        return FAIL(TL_ERR_UNSUPPORTED, "it does not offer %s%s", nic->name,
                    nic->kind == TL_NIC_EFA ? "" : ", which needs an IP address");
    rail->info = fabric.fi_dupinfo(best);
    if (!rail->info)
        return FAIL_NO_MEMORY("libfabric");
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    return check(fabric.fi_fabric(rail->info->fabric_attr, &rail->fabric, NULL), "fi_fabric")
               ?: check(fi_domain(rail->fabric, rail->info, &rail->domain, NULL), "fi_domain")
               ?: check(fi_av_open(rail->domain, &table, &rail->address_vector, NULL), "fi_av_open")
               ?: rail_open_endpoint(rail, TARGET);
}

static tl_status open_completions(struct rail *rail, struct endpoint *endpoint)
{
    struct fi_cq_attr attributes = {
        .size = COMPLETIONS, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
    if (fi_cq_open(rail->domain, &attributes, &endpoint->completions, NULL)) {
        attributes.wait_obj = FI_WAIT_NONE;
        endpoint->completions = NULL;
        return check(fi_cq_open(rail->domain, &attributes, &endpoint->completions, NULL),
                     "fi_cq_open");
    }
    int fd;
    if (!fi_control(&endpoint->completions->fid, FI_GETWAIT, &fd) &&
        !epoll_ctl(rail->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}))
        endpoint->fd = fd;
    return TL_OK;
}

tl_status rail_open_endpoint(struct rail *rail, unsigned role)
{
    struct endpoint *endpoint = &rail->endpoints[role];
    struct fid_ep *handle;
    endpoint->fd = -1;
    tl_status status =
        open_completions(rail, endpoint)
            ?: check(fi_endpoint(rail->domain, rail->info, &handle, NULL), "fi_endpoint");
    if (!status) {
        endpoint->handle = handle;
        int result = fi_ep_bind(handle, &rail->address_vector->fid, 0)
                         ?: fi_ep_bind(handle, &endpoint->completions->fid, FI_TRANSMIT | FI_RECV);
        status = check(result, "fi_ep_bind") ?: check(fi_enable(handle), "fi_enable");
    }
    if (status)
        rail_close_endpoint(rail, role);
    return status;
}

/* Every libfabric object begins with its fid. */
static void close_object(void *object)
{
    if (object)
        fi_close(object);
}

void rail_close_endpoint(struct rail *rail, unsigned role)
{
    struct endpoint *endpoint = &rail->endpoints[role];
    if (endpoint->completions && endpoint->fd >= 0)
        epoll_ctl(rail->epoll, EPOLL_CTL_DEL, endpoint->fd, NULL);
    /* On a NIC without shared receive queues, credits may be queued; see `preferences`. */
    if (endpoint->handle && endpoint->completions)
        fi_cq_read(endpoint->completions, NULL, 0);
    close_object(endpoint->handle);
    close_object(endpoint->completions);
    *endpoint = (struct endpoint){0};
}

void rail_close(struct rail *rail)
{
    for (unsigned role = 0; role < ENDPOINTS; role++)
        rail_close_endpoint(rail, role);
    close_object(rail->address_vector);
    close_object(rail->domain);
    close_object(rail->fabric);
    fabric.fi_freeinfo(rail->info);
}
