/* The types of NIXL's C++ API, as Towline provides it.
 *
 * Programs that were built against NIXL 1.2 to 1.5 have these layouts and numbers compiled in, so
 * none of them may change.
 */
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#pragma GCC visibility push(default)

class nixlSerDes;

/* Opaque. A backend belongs to its agent; the caller releases lists, requests and views. */
class nixlBackendH;
class nixlDlistH;
class nixlXferReqH;
using nixlMemViewH = void *;

enum nixl_mem_t : int { DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG };
enum nixl_xfer_op_t : int { NIXL_READ, NIXL_WRITE };

enum nixl_status_t : int {
    NIXL_IN_PROG = 1,
    NIXL_SUCCESS = 0,
    NIXL_ERR_NOT_POSTED = -1,
    NIXL_ERR_INVALID_PARAM = -2,
    NIXL_ERR_BACKEND = -3,
    NIXL_ERR_NOT_FOUND = -4,
    NIXL_ERR_MISMATCH = -5,
    NIXL_ERR_NOT_ALLOWED = -6,
    NIXL_ERR_REPOST_ACTIVE = -7,
    NIXL_ERR_UNKNOWN = -8,
    NIXL_ERR_NOT_SUPPORTED = -9,
    NIXL_ERR_REMOTE_DISCONNECT = -10,
    NIXL_ERR_CANCELED = -11,
    NIXL_ERR_NO_TELEMETRY = -12
};

enum class nixl_thread_sync_t {
    NIXL_THREAD_SYNC_NONE,
    NIXL_THREAD_SYNC_STRICT,
    NIXL_THREAD_SYNC_RW,
    NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE
};

enum class nixl_cost_t { ANALYTICAL_BACKEND };

/* A value without a name gives "BAD_SEG", "BAD_OP" or "BAD_STATUS". */
namespace nixlEnumStrings
{
std::string memTypeStr(const nixl_mem_t &memory);
std::string xferOpStr(const nixl_xfer_op_t &operation);
std::string statusStr(const nixl_status_t &status);
} // namespace nixlEnumStrings

using nixl_backend_t = std::string;
using nixl_blob_t = std::string; /* any bytes */
using nixl_mem_list_t = std::vector<nixl_mem_t>;
using nixl_b_params_t = std::unordered_map<std::string, std::string>;
using nixl_notifs_t = std::unordered_map<std::string, std::vector<nixl_blob_t>>; /* by sender */
using nixl_query_resp_t = std::optional<nixl_b_params_t>; /* empty if the item does not exist */
using chrono_point_t = std::chrono::steady_clock::time_point;
using chrono_period_us_t = std::chrono::microseconds;

/* The owner to name for the local side of requests. */
#define NIXL_INIT_AGENT ""

constexpr uint16_t default_comm_port = 8888;
extern const std::string default_metadata_label; /* of an agent's whole metadata, in etcd */
extern const std::string nixl_null_agent;        /* the owner of a hole in a memory view */

struct nixlAgentOptionalArgs {
    std::vector<nixlBackendH *> backends; /* that the call may use; with none, any */
    std::optional<nixl_blob_t> notif;     /* wins over the next two */
    nixl_blob_t notifMsg;                 /* counts only with `hasNotif` */
    bool hasNotif = false;
    bool skipDescMerge = false;   /* changes only the count that telemetry reports */
    bool includeConnInfo = false; /* ignored: metadata always has the connection details */
    std::string ipAddr;           /* of another agent's listener; if empty, etcd is used */
    int port = default_comm_port;
    std::string metadataLabel; /* in etcd, of partial metadata */
    nixl_blob_t customParam;   /* ignored */
};
using nixl_opt_args_t = nixlAgentOptionalArgs;

struct nixlXferTelemetry {
    chrono_point_t startTime;
    chrono_period_us_t postDuration;
    chrono_period_us_t xferDuration;
    size_t totalBytes;
    size_t descCount;
};
using nixl_xfer_telem_t = nixlXferTelemetry;

#pragma GCC visibility pop
