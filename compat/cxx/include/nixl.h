/* NIXL's C++ API, as Towline provides it. Link with `pkg-config --libs nixl`.
 *
 * Every call is thread-safe, whatever `syncMode` says, except that nothing else may use what is
 * being released. Only the constructor throws. A call that fails says why on standard error, as
 * NIXL_LOG_LEVEL allows.
 */
#pragma once

#include "nixl_descriptors.h"
#include "nixl_params.h"
#include "nixl_types.h"

#include <memory>
#if __cplusplus > 201703L
#include <span>
#endif

#pragma GCC visibility push(default)

struct nx_agent;

class nixlAgent
{
  public:
    /* Throws std::invalid_argument for a bad name, and std::runtime_error if it cannot start. */
    nixlAgent(const std::string &name, const nixlAgentConfig &config);
    /* Fails running requests, and deregisters all memory. */
    ~nixlAgent();
    nixlAgent(const nixlAgent &) = delete;
    nixlAgent &operator=(const nixlAgent &) = delete;

    /* ---- Backends ---- */

    nixl_status_t getAvailPlugins(std::vector<nixl_backend_t> &names);
    nixl_status_t getPluginParams(const nixl_backend_t &name, nixl_mem_list_t &memory,
                                  nixl_b_params_t &defaults) const;
    nixl_status_t createBackend(const nixl_backend_t &name, const nixl_b_params_t &parameters,
                                nixlBackendH *&backend);
    nixl_status_t getBackendParams(const nixlBackendH *backend, nixl_mem_list_t &memory,
                                   nixl_b_params_t &parameters) const;

    /* ---- Registration: all of a list, or none of it ---- */

    nixl_status_t registerMem(const nixl_reg_dlist_t &descs,
                              const nixl_opt_args_t *options = nullptr);
    nixl_status_t deregisterMem(const nixl_reg_dlist_t &descs,
                                const nixl_opt_args_t *options = nullptr);
    /* Looks up the item that each `metaInfo` names, in the one backend of `options`. */
    nixl_status_t queryMem(const nixl_reg_dlist_t &descs, std::vector<nixl_query_resp_t> &answers,
                           const nixl_opt_args_t *options) const;

    /* ---- Prepared lists. Without an owner, a list is the local side of requests. ---- */

    nixl_status_t prepXferDlist(const std::string &owner, const nixl_xfer_dlist_t &descs,
                                nixlDlistH *&list, const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t prepXferDlist(const std::string &owner, const nixl_stride_dlist_t &descs,
                                nixlDlistH *&list, const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t prepXferDlist(const nixl_xfer_dlist_t &descs, nixlDlistH *&list,
                                const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t prepXferDlist(const nixl_stride_dlist_t &descs, nixlDlistH *&list,
                                const nixl_opt_args_t *options = nullptr) const;
    /* Requests that were made from the list stay usable. */
    nixl_status_t releasedDlistH(nixlDlistH *list) const;

    /* ---- Requests ---- */

    nixl_status_t makeXferReq(const nixl_xfer_op_t &operation, const nixlDlistH *local,
                              const std::vector<int> &local_indices, const nixlDlistH *remote,
                              const std::vector<int> &remote_indices, nixlXferReqH *&request,
                              const nixl_opt_args_t *options = nullptr) const;
#if __cplusplus > 201703L
    nixl_status_t makeXferReq(nixl_xfer_op_t operation, const nixlDlistH &local,
                              std::span<const int> local_indices, const nixlDlistH &remote,
                              std::span<const int> remote_indices, nixlXferReqH *&request,
                              const nixl_opt_args_t *options = nullptr) const;
#endif
    nixl_status_t createXferReq(const nixl_xfer_op_t &operation, const nixl_xfer_dlist_t &local,
                                const nixl_xfer_dlist_t &remote, const std::string &owner,
                                nixlXferReqH *&request,
                                const nixl_opt_args_t *options = nullptr) const;
    /* Gives NIXL_IN_PROG, or an error. Options replace the request's notification, so options
     * without one remove it. */
    nixl_status_t postXferReq(nixlXferReqH *request,
                              const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t getXferStatus(nixlXferReqH *request) const;
    /* Gives the request's status until it has succeeded. */
    nixl_status_t getXferTelemetry(const nixlXferReqH *request, nixl_xfer_telem_t &telemetry) const;
    nixl_status_t queryXferBackend(const nixlXferReqH *request, nixlBackendH *&backend) const;
    /* There is no estimate: both times are zero, and `method` is none of the enumerators. */
    nixl_status_t estimateXferCost(const nixlXferReqH *request, std::chrono::microseconds &duration,
                                   std::chrono::microseconds &margin, nixl_cost_t &method,
                                   const nixl_opt_args_t *options = nullptr) const;
    /* Cancels the request if it is running. Afterwards nothing touches its local memory. */
    nixl_status_t releaseXferReq(nixlXferReqH *request) const;

    /* ---- Memory views, for the kernels of nixl_device.cuh ---- */

    nixl_status_t prepMemView(const nixl_local_dlist_t &descs, nixlMemViewH &view,
                              const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t prepMemView(const nixl_remote_dlist_t &descs, nixlMemViewH &view,
                              const nixl_opt_args_t *options = nullptr) const;
    void releaseMemView(nixlMemViewH view) const;

    /* ---- Notifications ---- */

    nixl_status_t genNotif(const std::string &peer, const nixl_blob_t &message,
                           const nixl_opt_args_t *options = nullptr) const;
    /* Appends to `notifications`. */
    nixl_status_t getNotifs(nixl_notifs_t &notifications, const nixl_opt_args_t *options = nullptr);

    /* ---- Metadata that the caller carries ---- */

    nixl_status_t getLocalMD(nixl_blob_t &metadata) const;
    nixl_status_t getLocalPartialMD(const nixl_reg_dlist_t &descs, nixl_blob_t &metadata,
                                    const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t loadRemoteMD(const nixl_blob_t &metadata, std::string &peer);
    nixl_status_t invalidateRemoteMD(const std::string &peer);
    /* Starts to dial, and does not wait. */
    nixl_status_t makeConnection(const std::string &peer, const nixl_opt_args_t *options = nullptr);

    /* ---- Metadata through a listener or etcd. The first four run in the background. ---- */

    nixl_status_t sendLocalMD(const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t sendLocalPartialMD(const nixl_reg_dlist_t &descs,
                                     const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t invalidateLocalMD(const nixl_opt_args_t *options = nullptr) const;
    nixl_status_t fetchRemoteMD(std::string peer, const nixl_opt_args_t *options = nullptr);
    /* NIXL_ERR_NOT_FOUND until the peer and `descs` are known. A fetch that has failed gives
     * another error, once. */
    nixl_status_t checkRemoteMD(std::string peer, const nixl_xfer_dlist_t &descs) const;

  private:
    nx_agent *core;
};

#pragma GCC visibility pop
