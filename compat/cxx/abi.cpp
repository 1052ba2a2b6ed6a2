/* What programs that were built against NIXL take for granted: layouts, numbers and constants. */

#include "front.h"
#include "nixl.h"
#include "serdes/serdes.h"

#include <ios>

#if !_GLIBCXX_USE_CXX11_ABI
#error "NIXL's clients need libstdc++, with its C++11 ABI"
#endif

/* GCC and Clang give the offsets of these classes, although the standard does not promise it. */
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define AT(type, field, offset) static_assert(offsetof(type, field) == (offset))

static_assert(sizeof(nixlAgent) == 8 && !std::is_polymorphic_v<nixlAgent>);
static_assert(sizeof(nixlSerDes) == 48);

static_assert(sizeof(nixlBasicDesc) == 24 && std::is_trivially_copyable_v<nixlBasicDesc>);
AT(nixlBasicDesc, addr, offsetof(nx_desc, address));
AT(nixlBasicDesc, len, offsetof(nx_desc, length));
AT(nixlBasicDesc, devId, offsetof(nx_desc, device));
static_assert(sizeof(nixlStrideDesc) == 40);
AT(nixlStrideDesc, stride, 24);
AT(nixlStrideDesc, count, 32);
static_assert(sizeof(nixlBlobDesc) == 56 && sizeof(nixlRemoteDesc) == 56);
AT(nixlBlobDesc, metaInfo, 24);
AT(nixlRemoteDesc, remoteAgent, 24);

static_assert(sizeof(nixl_xfer_dlist_t) == 40);
struct ListLayout : nixl_xfer_dlist_t {
    static void check()
    {
        AT(ListLayout, type, 8);
        AT(ListLayout, descs, 16);
    }
};

static_assert(sizeof(nixlAgentConfig) == 40);
AT(nixlAgentConfig, useListenThread, 1);
AT(nixlAgentConfig, listenPort, 2);
AT(nixlAgentConfig, syncMode, 4);
AT(nixlAgentConfig, captureTelemetry, 8);
AT(nixlAgentConfig, pthrDelay, 16);
AT(nixlAgentConfig, lthrDelay, 24);
AT(nixlAgentConfig, etcdWatchTimeout, 32);

static_assert(sizeof(nixlAgentOptionalArgs) == 208);
AT(nixlAgentOptionalArgs, notif, 24);
AT(nixlAgentOptionalArgs, notifMsg, 64);
AT(nixlAgentOptionalArgs, hasNotif, 96);
AT(nixlAgentOptionalArgs, skipDescMerge, 97);
AT(nixlAgentOptionalArgs, includeConnInfo, 98);
AT(nixlAgentOptionalArgs, ipAddr, 104);
AT(nixlAgentOptionalArgs, port, 136);
AT(nixlAgentOptionalArgs, metadataLabel, 144);
AT(nixlAgentOptionalArgs, customParam, 176);

static_assert(sizeof(nixlXferTelemetry) == 40);
AT(nixlXferTelemetry, postDuration, 8);
AT(nixlXferTelemetry, xferDuration, 16);
AT(nixlXferTelemetry, totalBytes, 24);
AT(nixlXferTelemetry, descCount, 32);

/* The front casts between its enumerations and the core's. */
static_assert(+FILE_SEG == +NX_FILE && +NIXL_WRITE == +NX_WRITE && +NIXL_IN_PROG == +NX_IN_PROG &&
              +NIXL_ERR_NO_TELEMETRY == +NX_ERR_NO_TELEMETRY);
static_assert(default_comm_port == NX_DEFAULT_PORT);

/* A program that GCC 13 or later built leaves it to libstdc++ to set up std::cout. An older
 * libstdc++ does not, so NIXL's clients crash there unless a library does. */
static const std::ios_base::Init standard_streams;

const std::string default_metadata_label = "metadata";
const std::string nixl_null_agent = NX_NULL_AGENT;

std::string nixlEnumStrings::memTypeStr(const nixl_mem_t &memory)
{
    const char *name = nx_memory_name(static_cast<nx_memory>(memory));
    return name ? name : "BAD_SEG";
}

std::string nixlEnumStrings::xferOpStr(const nixl_xfer_op_t &operation)
{
    return operation == NIXL_READ ? "READ" : operation == NIXL_WRITE ? "WRITE" : "BAD_OP";
}

std::string nixlEnumStrings::statusStr(const nixl_status_t &status)
{
    const char *name = nx_status_name(static_cast<nx_status>(status));
    return name ? name : "BAD_STATUS";
}
