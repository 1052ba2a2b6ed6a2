/* nixlAgent. Each method converts its arguments, and calls the core. */

#include "front.h"
#include "nixl.h"

#include <atomic>
#include <stdexcept>

using front::c_string;
using front::guarded;
using front::required;
using front::rows_of;
using std::chrono::microseconds;
using std::chrono::nanoseconds;

/* ---- Handles. A `nixlBackendH *` is the core's own pointer. ---- */

class nixlDlistH
{
  public:
    nx_list core{};

    ~nixlDlistH()
    {
        nx_list_release(&core);
    }
};

class nixlXferReqH
{
  public:
    mutable nx_request core{};
    /* Some clients poll a failed request for ever, so each post's failure is reported once. */
    std::atomic<bool> has_reported{false};

    ~nixlXferReqH()
    {
        nx_request_release(&core);
    }
};

static nixlBackendH *handle_of(const nx_backend *backend)
{
    return reinterpret_cast<nixlBackendH *>(const_cast<nx_backend *>(backend));
}

/* ---- Optional arguments ---- */

static nx_backends backends_of(const nixl_opt_args_t *options)
{
    if (!options)
        return {};
    for (const nixlBackendH *backend : options->backends)
        required(backend);
    return {reinterpret_cast<const nx_backend *const *>(options->backends.data()),
            options->backends.size()};
}

static nx_status set_notification(nx_request *request, const nixl_opt_args_t &options)
{
    if (!options.notif && !options.hasNotif)
        return nx_request_set_notification(request, nullptr);
    nx_text message = front::text_of(options.notif ? *options.notif : options.notifMsg);
    return nx_request_set_notification(request, &message);
}

static nx_place place_of(const nixl_opt_args_t *options)
{
    return options ? nx_place{c_string(options->ipAddr), options->port, nullptr} : nx_place{};
}

static nx_place labelled_place_of(const nixl_opt_args_t *options)
{
    nx_place place = place_of(options);
    if (options && !options->metadataLabel.empty())
        place.label = c_string(options->metadataLabel);
    return place;
}

/* ---- Agents and backends ---- */

nixlAgent::nixlAgent(const std::string &name, const nixlAgentConfig &config)
{
    constexpr auto longest = std::chrono::duration_cast<microseconds>(nanoseconds::max());
    nanoseconds timeout = std::clamp(config.etcdWatchTimeout, microseconds::zero(), longest);
    nx_config settings{config.useListenThread, config.listenPort, config.captureTelemetry,
                       timeout.count()};
    nixl_status_t status =
        guarded([&] { return nx_agent_create(c_string(name), &settings, &core); });
    if (status == NIXL_ERR_INVALID_PARAM)
        throw std::invalid_argument(nx_last_error());
    if (status != NIXL_SUCCESS)
        throw std::runtime_error(nx_last_error());
}

nixlAgent::~nixlAgent()
{
    nx_agent_release(core);
}

static nx_status describe_backend(const nx_plugin &plugin, const tl_option *options, size_t count,
                                  nixl_mem_list_t &memory, nixl_b_params_t &parameters)
{
    memory.clear();
    for (nx_memory kind : std::span(plugin.memory, plugin.memory_count))
        memory.push_back(static_cast<nixl_mem_t>(kind));
    parameters.clear();
    for (const tl_option &option : std::span(options, count))
        parameters[option.name] = option.value;
    return NX_SUCCESS;
}

nixl_status_t nixlAgent::getAvailPlugins(std::vector<nixl_backend_t> &names)
{
    return guarded([&] {
        names.clear();
        while (const nx_plugin *plugin = nx_plugin_at(names.size()))
            names.emplace_back(plugin->name);
        return NX_SUCCESS;
    });
}

nixl_status_t nixlAgent::getPluginParams(const nixl_backend_t &name, nixl_mem_list_t &memory,
                                         nixl_b_params_t &defaults) const
{
    return guarded([&] {
        const nx_plugin *plugin;
        if (nx_status status = nx_plugin_find(c_string(name), &plugin))
            return status;
        return describe_backend(*plugin, plugin->defaults, plugin->default_count, memory, defaults);
    });
}

nixl_status_t nixlAgent::createBackend(const nixl_backend_t &name,
                                       const nixl_b_params_t &parameters, nixlBackendH *&backend)
{
    return guarded([&] {
        std::vector<tl_option> given;
        for (const auto &[key, value] : parameters)
            given.push_back({c_string(key), c_string(value)});
        const nx_backend *made;
        nx_status status =
            nx_backend_create(core, c_string(name), given.data(), given.size(), &made);
        if (status == NX_SUCCESS)
            backend = handle_of(made);
        return status;
    });
}

nixl_status_t nixlAgent::getBackendParams(const nixlBackendH *backend, nixl_mem_list_t &memory,
                                          nixl_b_params_t &parameters) const
{
    return guarded([&] {
        const nx_backend &it = required(reinterpret_cast<const nx_backend *>(backend));
        if (nx_status status = nx_backend_check(core, &it))
            return status;
        return describe_backend(*it.plugin, it.parameters, it.parameter_count, memory, parameters);
    });
}

/* ---- Registration ---- */

nixl_status_t nixlAgent::registerMem(const nixl_reg_dlist_t &descs, const nixl_opt_args_t *options)
{
    nx_descs rows = rows_of(descs);
    return guarded([&] { return nx_register(core, &rows, backends_of(options)); });
}

nixl_status_t nixlAgent::deregisterMem(const nixl_reg_dlist_t &descs,
                                       const nixl_opt_args_t *options)
{
    nx_descs rows = rows_of(descs);
    return guarded([&] { return nx_deregister(core, &rows, backends_of(options)); });
}

nixl_status_t nixlAgent::queryMem(const nixl_reg_dlist_t &descs,
                                  std::vector<nixl_query_resp_t> &answers,
                                  const nixl_opt_args_t *options) const
{
    return guarded([&] {
        nx_backends backends = backends_of(options);
        if (backends.count != 1)
            throw front::Refusal{"a query needs exactly one backend"};
        nx_descs rows = rows_of(descs);
        std::vector<nx_item> items(rows.count);
        if (nx_status status = nx_query(core, &rows, backends.at[0], items.data()))
            return status;
        std::vector<nixl_query_resp_t> found(items.size());
        for (size_t row = 0; row < items.size(); row++) {
            if (!items[row].exists)
                continue;
            nixl_b_params_t &facts = found[row].emplace();
            for (const auto &fact : std::span(items[row].facts, items[row].count))
                facts[fact.name] = fact.value;
        }
        answers.swap(found);
        return NX_SUCCESS;
    });
}

/* ---- Prepared lists ---- */

static nixl_status_t prepare(nx_agent *agent, const std::string &owner, const nx_descs &rows,
                             nixlDlistH *&list, const nixl_opt_args_t *options)
{
    list = nullptr;
    return guarded([&] {
        auto made = std::make_unique<nixlDlistH>();
        nx_status status =
            nx_list_prepare(agent, c_string(owner), &rows, backends_of(options), &made->core);
        if (status == NX_SUCCESS)
            list = made.release();
        return status;
    });
}

nixl_status_t nixlAgent::prepXferDlist(const std::string &owner, const nixl_xfer_dlist_t &descs,
                                       nixlDlistH *&list, const nixl_opt_args_t *options) const
{
    return prepare(core, owner, rows_of(descs), list, options);
}

nixl_status_t nixlAgent::prepXferDlist(const std::string &owner, const nixl_stride_dlist_t &descs,
                                       nixlDlistH *&list, const nixl_opt_args_t *options) const
{
    return prepare(core, owner, rows_of(descs), list, options);
}

nixl_status_t nixlAgent::prepXferDlist(const nixl_xfer_dlist_t &descs, nixlDlistH *&list,
                                       const nixl_opt_args_t *options) const
{
    return prepare(core, NIXL_INIT_AGENT, rows_of(descs), list, options);
}

nixl_status_t nixlAgent::prepXferDlist(const nixl_stride_dlist_t &descs, nixlDlistH *&list,
                                       const nixl_opt_args_t *options) const
{
    return prepare(core, NIXL_INIT_AGENT, rows_of(descs), list, options);
}

nixl_status_t nixlAgent::releasedDlistH(nixlDlistH *list) const
{
    delete list;
    return NIXL_SUCCESS;
}

/* ---- Requests ---- */

/* `fill` makes the core's request. */
template <class Fill>
static nixl_status_t new_request(nixlXferReqH *&request, const nixl_opt_args_t *options, Fill fill)
{
    request = nullptr;
    return guarded([&] {
        auto made = std::make_unique<nixlXferReqH>();
        nx_status status = fill(&made->core);
        if (status == NX_SUCCESS && options)
            status = set_notification(&made->core, *options);
        if (status == NX_SUCCESS)
            request = made.release();
        return status;
    });
}

static nixl_status_t make_request(nx_agent *agent, nixl_xfer_op_t operation,
                                  const nixlDlistH *local, std::span<const int> local_indices,
                                  const nixlDlistH *remote, std::span<const int> remote_indices,
                                  nixlXferReqH *&request, const nixl_opt_args_t *options)
{
    return new_request(request, options, [&](nx_request *made) {
        nx_side here{&required(local).core, local_indices.data(), local_indices.size(), TL_INT32};
        nx_side there{&required(remote).core, remote_indices.data(), remote_indices.size(),
                      TL_INT32};
        return nx_request_make(agent, static_cast<nx_operation>(operation), &here, &there,
                               options && options->skipDescMerge, made);
    });
}

nixl_status_t nixlAgent::makeXferReq(const nixl_xfer_op_t &operation, const nixlDlistH *local,
                                     const std::vector<int> &local_indices,
                                     const nixlDlistH *remote,
                                     const std::vector<int> &remote_indices, nixlXferReqH *&request,
                                     const nixl_opt_args_t *options) const
{
    return make_request(core, operation, local, local_indices, remote, remote_indices, request,
                        options);
}

nixl_status_t nixlAgent::makeXferReq(nixl_xfer_op_t operation, const nixlDlistH &local,
                                     std::span<const int> local_indices, const nixlDlistH &remote,
                                     std::span<const int> remote_indices, nixlXferReqH *&request,
                                     const nixl_opt_args_t *options) const
{
    /* Bindings make these references from integers, and the compiler would take them to be valid.
     */
    const nixlDlistH *volatile sides[] = {&local, &remote};
    return make_request(core, operation, sides[0], local_indices, sides[1], remote_indices, request,
                        options);
}

nixl_status_t nixlAgent::createXferReq(const nixl_xfer_op_t &operation,
                                       const nixl_xfer_dlist_t &local,
                                       const nixl_xfer_dlist_t &remote, const std::string &owner,
                                       nixlXferReqH *&request, const nixl_opt_args_t *options) const
{
    return new_request(request, options, [&](nx_request *made) {
        nx_descs here = rows_of(local), there = rows_of(remote);
        return nx_request_create(core, static_cast<nx_operation>(operation), &here, &there,
                                 c_string(owner), backends_of(options), made);
    });
}

nixl_status_t nixlAgent::postXferReq(nixlXferReqH *request, const nixl_opt_args_t *options) const
{
    return guarded([&] {
        required(request).has_reported.store(false, std::memory_order_relaxed);
        nx_status status = options ? set_notification(&request->core, *options) : NX_SUCCESS;
        return status == NX_SUCCESS ? nx_request_post(&request->core) : status;
    });
}

nixl_status_t nixlAgent::getXferStatus(nixlXferReqH *request) const
{
    if (!request)
        return static_cast<nixl_status_t>(nx_refuse(NX_ERR_INVALID_PARAM, "the handle is null"));
    nx_status status = nx_request_status(&request->core);
    if (status < NX_ERR_NOT_POSTED && !request->has_reported.exchange(true))
        nx_report(status);
    return static_cast<nixl_status_t>(status);
}

nixl_status_t nixlAgent::getXferTelemetry(const nixlXferReqH *request,
                                          nixl_xfer_telem_t &telemetry) const
{
    return guarded([&] {
        nx_telemetry it;
        nx_status status = nx_request_telemetry(core, &required(request).core, &it);
        if (status == NX_SUCCESS)
            telemetry = {chrono_point_t(nanoseconds(it.start)),
                         std::chrono::duration_cast<microseconds>(nanoseconds(it.post_duration)),
                         std::chrono::duration_cast<microseconds>(nanoseconds(it.duration)),
                         it.bytes, it.descs};
        return status;
    });
}

nixl_status_t nixlAgent::queryXferBackend(const nixlXferReqH *request, nixlBackendH *&backend) const
{
    return guarded([&] {
        const nx_backend *found;
        nx_status status = nx_request_backend(core, &required(request).core, &found);
        if (status == NX_SUCCESS)
            backend = handle_of(found);
        return status;
    });
}

nixl_status_t nixlAgent::estimateXferCost(const nixlXferReqH *request, microseconds &duration,
                                          microseconds &margin, nixl_cost_t &method,
                                          const nixl_opt_args_t *options) const
{
    return guarded([&] {
        required(request);
        duration = margin = microseconds::zero();
        method = static_cast<nixl_cost_t>(-1);
        return NX_SUCCESS;
    });
}

nixl_status_t nixlAgent::releaseXferReq(nixlXferReqH *request) const
{
    return guarded([&] {
        delete &required(request);
        return NX_SUCCESS;
    });
}

/* ---- Memory views ---- */

static nixl_status_t make_view(nx_agent *agent, const nx_descs &rows, bool is_remote,
                               nixlMemViewH &view)
{
    return guarded([&] {
        const void *made;
        nx_status status = nx_view_create(agent, &rows, is_remote, -1, &made);
        if (status == NX_SUCCESS)
            view = const_cast<void *>(made);
        return status;
    });
}

nixl_status_t nixlAgent::prepMemView(const nixl_local_dlist_t &descs, nixlMemViewH &view,
                                     const nixl_opt_args_t *options) const
{
    return make_view(core, rows_of(descs), false, view);
}

nixl_status_t nixlAgent::prepMemView(const nixl_remote_dlist_t &descs, nixlMemViewH &view,
                                     const nixl_opt_args_t *options) const
{
    return make_view(core, rows_of(descs), true, view);
}

void nixlAgent::releaseMemView(nixlMemViewH view) const
{
    nx_view_release(core, view);
}

/* ---- Notifications ---- */

nixl_status_t nixlAgent::genNotif(const std::string &peer, const nixl_blob_t &message,
                                  const nixl_opt_args_t *options) const
{
    return guarded([&] { return nx_notify(core, c_string(peer), front::text_of(message)); });
}

/* The core calls this, so no exception may leave it. Without memory, the notification waits. */
static bool append_notification(void *notifications, const char *sender, nx_text message)
{
    try {
        (*static_cast<nixl_notifs_t *>(notifications))[sender].emplace_back(message.bytes,
                                                                            message.size);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}

nixl_status_t nixlAgent::getNotifs(nixl_notifs_t &notifications, const nixl_opt_args_t *options)
{
    return guarded(
        [&] { return nx_notifications_take(core, append_notification, &notifications); });
}

/* ---- Metadata ---- */

static nixl_status_t export_metadata(nx_agent *agent, const nx_descs *only, nixl_blob_t &metadata)
{
    return guarded([&] {
        void *bytes;
        size_t size;
        nx_status status = nx_metadata_export(agent, only, &bytes, &size);
        if (status == NX_SUCCESS)
            metadata = front::adopt(bytes, size);
        return status;
    });
}

nixl_status_t nixlAgent::getLocalMD(nixl_blob_t &metadata) const
{
    return export_metadata(core, nullptr, metadata);
}

nixl_status_t nixlAgent::getLocalPartialMD(const nixl_reg_dlist_t &descs, nixl_blob_t &metadata,
                                           const nixl_opt_args_t *options) const
{
    nx_descs rows = rows_of(descs);
    return export_metadata(core, &rows, metadata);
}

nixl_status_t nixlAgent::loadRemoteMD(const nixl_blob_t &metadata, std::string &peer)
{
    return guarded([&] {
        char name[TL_MAX_NAME + 1];
        nx_status status = nx_metadata_load(core, metadata.data(), metadata.size(), name);
        if (status == NX_SUCCESS)
            peer = name;
        return status;
    });
}

nixl_status_t nixlAgent::invalidateRemoteMD(const std::string &peer)
{
    bool is_unknown = false;
    nixl_status_t result = guarded([&] {
        nx_status status = nx_peer_remove(core, c_string(peer));
        is_unknown = status == NX_ERR_NOT_FOUND;
        return is_unknown ? NX_SUCCESS : status;
    });
    return is_unknown ? NIXL_ERR_NOT_FOUND : result;
}

nixl_status_t nixlAgent::makeConnection(const std::string &peer, const nixl_opt_args_t *options)
{
    return guarded([&] { return nx_peer_connect(core, c_string(peer)); });
}

nixl_status_t nixlAgent::sendLocalMD(const nixl_opt_args_t *options) const
{
    return guarded([&] { return nx_metadata_send(core, nullptr, place_of(options)); });
}

nixl_status_t nixlAgent::sendLocalPartialMD(const nixl_reg_dlist_t &descs,
                                            const nixl_opt_args_t *options) const
{
    nx_descs rows = rows_of(descs);
    return guarded([&] { return nx_metadata_send(core, &rows, labelled_place_of(options)); });
}

nixl_status_t nixlAgent::invalidateLocalMD(const nixl_opt_args_t *options) const
{
    return guarded([&] { return nx_metadata_withdraw(core, place_of(options)); });
}

// NOLINTBEGIN(performance-unnecessary-value-param): NIXL's symbols take these names by value
nixl_status_t nixlAgent::fetchRemoteMD(std::string peer, const nixl_opt_args_t *options)
{
    return guarded(
        [&] { return nx_metadata_fetch(core, c_string(peer), labelled_place_of(options)); });
}

nixl_status_t nixlAgent::checkRemoteMD(std::string peer, const nixl_xfer_dlist_t &descs) const
{
    nx_descs rows = rows_of(descs);
    nixl_status_t status = guarded([&] { return nx_peer_check(core, c_string(peer), &rows); });
    /* Here NOT_FOUND tells clients to keep polling, so a fetch that has failed must not give it. */
    if (status == NIXL_ERR_NOT_FOUND)
        return NIXL_ERR_BACKEND;
    return status == NIXL_IN_PROG ? NIXL_ERR_NOT_FOUND : status;
}
// NOLINTEND(performance-unnecessary-value-param)
