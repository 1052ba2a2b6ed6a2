/* The settings of an agent in NIXL's C++ API, as Towline provides it. */
#pragma once

#include "nixl_types.h"

/* Only the listener, telemetry and etcd fields matter: Towline always progresses, and locks. */
struct nixlAgentConfig {
    static constexpr bool kDefaultUseProgThread = false;
    static constexpr bool kDefaultUseListenThread = false;
    static constexpr uint16_t kDefaultListenPort = default_comm_port;
    static constexpr nixl_thread_sync_t kDefaultSyncMode =
        nixl_thread_sync_t::NIXL_THREAD_SYNC_DEFAULT;
    static constexpr bool kDefaultCaptureTelemetry = false;
    static constexpr uint64_t kDefaultPthrDelayUs = 0;
    static constexpr uint64_t kDefaultLthrDelayUs = 100000;
    static constexpr std::chrono::microseconds kDefaultEtcdWatchTimeout = std::chrono::seconds(5);

    bool useProgThread;
    bool useListenThread;
    uint16_t listenPort; /* 0 picks one */
    nixl_thread_sync_t syncMode;
    bool captureTelemetry;
    uint64_t pthrDelay;
    uint64_t lthrDelay;
    std::chrono::microseconds etcdWatchTimeout; /* how long a fetch waits for its key */

    nixlAgentConfig(bool progresses = kDefaultUseProgThread, bool listens = kDefaultUseListenThread,
                    uint16_t port = kDefaultListenPort, nixl_thread_sync_t sync = kDefaultSyncMode,
                    unsigned /* workers */ = 1, uint64_t progress_delay = kDefaultPthrDelayUs,
                    uint64_t listener_delay = kDefaultLthrDelayUs,
                    bool captures_telemetry = kDefaultCaptureTelemetry,
                    std::chrono::microseconds etcd_timeout = kDefaultEtcdWatchTimeout) noexcept
        : useProgThread(progresses), useListenThread(listens), listenPort(port), syncMode(sync),
          captureTelemetry(captures_telemetry), pthrDelay(progress_delay),
          lthrDelay(listener_delay), etcdWatchTimeout(etcd_timeout)
    {
    }
};
