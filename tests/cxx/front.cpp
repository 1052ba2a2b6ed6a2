/* libnixl.so as a C++ client sees it: the agent "near" is here, and "far" in a child process. */

#include <nixl.h>
#include <serdes/serdes.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <netinet/in.h>
#include <stdexcept>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace std::string_literals;
using Messages = std::vector<std::string>;

#define CHECK(...) check((__VA_ARGS__), __LINE__, #__VA_ARGS__)
#define GIVES(expected, ...) gives(expected, (__VA_ARGS__), __LINE__, #__VA_ARGS__)
#define OK(...) GIVES(NIXL_SUCCESS, __VA_ARGS__)
#define REFUSED(...) GIVES(NIXL_ERR_INVALID_PARAM, __VA_ARGS__)

static void check(bool holds, int line, const char *text)
{
    if (!holds) {
        std::fprintf(stderr, "FAILED at line %d: %s\n", line, text);
        std::_Exit(1);
    }
}

static void gives(nixl_status_t expected, nixl_status_t status, int line, const char *text)
{
    if (status != expected)
        check(false, line, (text + " gave "s + nixlEnumStrings::statusStr(status)).c_str());
}

template <class Error, class Call> static bool throws(Call call)
{
    try {
        call();
    } catch (const Error &) {
        return true;
    }
    return false;
}

/* Polls as NIXL's clients do, with no deadline; CTest has one. */
template <class Call> static nixl_status_t poll_while(nixl_status_t waiting, Call call)
{
    nixl_status_t status;
    while ((status = call()) == waiting)
        usleep(200);
    return status;
}

constexpr size_t BLOCK = 4096, BLOCKS = 16;

/* The child has its own copy, at the same address, in which block i is full of i + 1. */
static unsigned char pool[BLOCKS][BLOCK];

static bool block_is(size_t block, size_t value)
{
    return std::count(pool[block], pool[block] + BLOCK, value) == BLOCK;
}

static nixl_xfer_dlist_t blocks(std::initializer_list<size_t> numbers)
{
    nixl_xfer_dlist_t list(DRAM_SEG);
    for (size_t number : numbers)
        list.addDesc({reinterpret_cast<uintptr_t>(pool[number]), BLOCK, 0});
    return list;
}

static nixl_reg_dlist_t whole_pool()
{
    nixl_reg_dlist_t list(DRAM_SEG);
    list.addDesc({reinterpret_cast<uintptr_t>(pool), sizeof pool, 0, ""});
    return list;
}

static nixl_opt_args_t notifying(const std::string &message)
{
    nixl_opt_args_t options;
    options.notif = message;
    return options;
}

struct Agent : nixlAgent {
    nixlBackendH *ucx = nullptr;

    Agent(const std::string &name, const nixlAgentConfig &config) : nixlAgent(name, config)
    {
        OK(createBackend("UCX", {}, ucx));
        OK(registerMem(whole_pool()));
    }

    nixl_status_t wait(nixlXferReqH *request)
    {
        return poll_while(NIXL_IN_PROG, [&] { return getXferStatus(request); });
    }

    void run(nixlXferReqH *request, const nixl_opt_args_t *options = nullptr)
    {
        GIVES(NIXL_IN_PROG, postXferReq(request, options));
        OK(wait(request));
    }

    /* Everything that "far" has heard since the last call, which it echoes. */
    Messages heard_by_far()
    {
        OK(genNotif("far", "end"));
        nixl_notifs_t all{{"far", {"kept"}}};
        while (all["far"].back() != "end") {
            OK(getNotifs(all));
            usleep(200);
        }
        CHECK(all["far"].front() == "kept");
        return {all["far"].begin() + 1, all["far"].end() - 1};
    }
};

[[noreturn]] static void be_far(uint16_t port, int ready)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t block = 0; block < BLOCKS; block++)
        std::memset(pool[block], static_cast<int>(block + 1), BLOCK);
    Agent far("far", nixlAgentConfig(true, true, port));
    CHECK(write(ready, "", 1) == 1);
    OK(poll_while(NIXL_ERR_NOT_FOUND, [&] { return far.checkRemoteMD("near", blocks({0})); }));
    for (;; usleep(200)) {
        nixl_notifs_t heard;
        OK(far.getNotifs(heard));
        for (const std::string &message : heard["near"])
            OK(far.genNotif("near", message));
    }
}

/* The socket stays bound, so that no other test is given the port. It never listens. */
static uint16_t reserve_port()
{
    int holder = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    CHECK(!setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
    CHECK(!bind(holder, reinterpret_cast<sockaddr *>(&address), size));
    CHECK(!getsockname(holder, reinterpret_cast<sockaddr *>(&address), &size));
    return ntohs(address.sin_port);
}

template <class T> static void list_survives_serialising(const T &first, const T &second)
{
    nixlDescList<T> list(VRAM_SEG);
    list.addDesc(first);
    list.addDesc(second);
    nixlSerDes writer, reader;
    OK(list.serialize(&writer));
    OK(writer.addStr("after", "a\0b"s));
    std::string bytes = writer.exportStr();
    OK(reader.importStr(bytes));
    CHECK(nixlDescList<T>(&reader) == list);
    CHECK(reader.getStr("other").empty() && reader.getStr("after") == "a\0b"s);

    OK(reader.importStr(bytes.substr(0, bytes.size() / 2)));
    CHECK(nixlDescList<T>(&reader).isEmpty());
    CHECK(nixlDescList<T>(nullptr).isEmpty());
    REFUSED(list.serialize(nullptr));

    CHECK(list.getIndex(second) == 1 && list.getIndex({9, 9, 9}) == NIXL_ERR_NOT_FOUND);
    CHECK(list.trim().getType() == VRAM_SEG && list.trim()[1] == nixlBasicDesc(second));
    CHECK(throws<std::out_of_range>([&] { list.remDesc(2); }));
    CHECK(throws<std::out_of_range>([&] { list.remDesc(-1); }));
    list.remDesc(0);
    CHECK(list.descCount() == 1 && list[0] == second);
}

static void containers_hold_what_they_are_given()
{
    list_survives_serialising<nixlBasicDesc>({1, 2, 3}, {4, 5, 6});
    list_survives_serialising<nixlStrideDesc>({1, 2, 3, 7, 8}, {4, 5, 6, 9, 10});
    list_survives_serialising<nixlBlobDesc>({1, 2, 3, ""}, {4, 5, 6, "x\0y"s});
    list_survives_serialising<nixlRemoteDesc>({1, 2, 3, nixl_null_agent}, {4, 5, 6, "far"});

    nixlSerDes buffer;
    OK(whole_pool().serialize(&buffer));
    CHECK(nixl_xfer_dlist_t(&buffer).isEmpty());
    GIVES(NIXL_ERR_MISMATCH, buffer.importStr("junk"));
    OK(buffer.importStr("nixlSerDes|t" + std::string(12, '\xff')));
    CHECK(buffer.getBufLen("t") == -1);
    REFUSED(buffer.addBuf("t", "", -1));

    nixlBlobDesc desc(10, 10, 0, "meta");
    CHECK(nixlBlobDesc(desc.serialize()) == desc && !(desc == nixlBlobDesc(desc, "other")));
    CHECK(nixlBlobDesc("short"s) == nixlBlobDesc(0, 0, 0, ""));
    CHECK(desc.covers({12, 8, 0}) && !desc.covers({12, 9, 0}) && !desc.covers({12, SIZE_MAX, 0}));
    CHECK(desc.overlaps({19, 5, 0}) && !desc.overlaps({20, 5, 0}) && !desc.overlaps({10, 5, 1}));

    CHECK(nixlEnumStrings::memTypeStr(OBJ_SEG) == "OBJ_SEG");
    CHECK(nixlEnumStrings::xferOpStr(NIXL_WRITE) == "WRITE");
    CHECK(nixlEnumStrings::statusStr(NIXL_ERR_CANCELED) == "NIXL_ERR_CANCELED");
    CHECK(nixlEnumStrings::memTypeStr(nixl_mem_t(7)) == "BAD_SEG");
    CHECK(nixlEnumStrings::statusStr(nixl_status_t(7)) == "BAD_STATUS");
}

static void agents_meet_through_a_listener(Agent &near, uint16_t port)
{
    CHECK(throws<std::runtime_error>(
        [&] { nixlAgent("second", nixlAgentConfig(true, true, port)); }));

    nixl_opt_args_t listener;
    listener.ipAddr = "127.0.0.1";
    listener.port = port;
    auto outcome_of_fetch = [&](const char *name) {
        OK(near.fetchRemoteMD(name, &listener));
        return poll_while(NIXL_ERR_NOT_FOUND, [&] { return near.checkRemoteMD(name, blocks({})); });
    };
    GIVES(NIXL_ERR_NOT_FOUND, near.checkRemoteMD("far", blocks({})));
    CHECK(outcome_of_fetch("nobody") < 0);
    OK(outcome_of_fetch("far"));
    OK(near.sendLocalMD(&listener));
    OK(near.makeConnection("far"));
    CHECK(near.heard_by_far().empty());
}

static void prepared_lists_move_the_chosen_blocks(Agent &near)
{
    nixl_stride_dlist_t every_other(DRAM_SEG);
    every_other.emplace(reinterpret_cast<uintptr_t>(pool), BLOCK, 0, 2 * BLOCK, BLOCKS / 2);
    nixlDlistH *ours, *theirs;
    OK(near.prepXferDlist(blocks({0, 1, 2}), ours));
    OK(near.prepXferDlist("far", every_other, theirs));

    nixlXferReqH *request;
    REFUSED(near.makeXferReq(NIXL_READ, ours, {3}, theirs, {0}, request));
    REFUSED(near.makeXferReq(NIXL_READ, ours, {-1}, theirs, {0}, request));
    REFUSED(near.makeXferReq(NIXL_READ, ours, {0, 1}, theirs, {0}, request));
    REFUSED(near.makeXferReq(NIXL_READ, theirs, {0}, ours, {0}, request));
    REFUSED(near.makeXferReq(NIXL_READ, ours, {0}, nullptr, {0}, request));
    REFUSED(near.makeXferReq(nixl_xfer_op_t(2), ours, {0}, theirs, {0}, request));
    CHECK(!request);
    OK(near.makeXferReq(NIXL_READ, ours, {2, 0}, theirs, {1, 7}, request));
    OK(near.releasedDlistH(ours));
    OK(near.releasedDlistH(theirs));

    nixl_xfer_telem_t telemetry;
    GIVES(NIXL_ERR_NOT_POSTED, near.getXferStatus(request));
    GIVES(NIXL_ERR_NOT_POSTED, near.getXferTelemetry(request, telemetry));
    auto before = std::chrono::steady_clock::now();
    near.run(request);
    CHECK(block_is(2, 3) && block_is(0, 15) && block_is(1, 0));
    OK(near.getXferTelemetry(request, telemetry));
    CHECK(telemetry.totalBytes == 2 * BLOCK && telemetry.descCount == 2);
    CHECK(before <= telemetry.startTime && telemetry.startTime <= std::chrono::steady_clock::now());
    CHECK(telemetry.xferDuration.count() > 0);

    nixlBackendH *backend;
    OK(near.queryXferBackend(request, backend));
    CHECK(backend == near.ucx);
    OK(near.releaseXferReq(request));
}

static void options_replace_a_requests_notification(Agent &near)
{
    nixl_opt_args_t both = notifying("wins\0"s), old_form, none;
    both.hasNotif = old_form.hasNotif = true;
    both.notifMsg = none.notifMsg = "loses";
    old_form.notifMsg = "old";

    nixlXferReqH *request;
    OK(near.createXferReq(NIXL_WRITE, blocks({0}), blocks({9}), "far", request, &both));
    near.run(request);
    near.run(request, &old_form);
    near.run(request);
    near.run(request, &none);
    near.run(request);
    CHECK(near.heard_by_far() == Messages{"wins\0"s, "old", "old"});
    OK(near.releaseXferReq(request));

    OK(near.createXferReq(NIXL_READ, blocks({5}), blocks({9}), "far", request));
    near.run(request);
    CHECK(block_is(5, 15));
    OK(near.releaseXferReq(request));
}

static void an_agent_notifies_itself_by_writing_a_list_onto_itself(Agent &near)
{
    nixl_opt_args_t options = notifying("self");
    nixlXferReqH *request;
    OK(near.createXferReq(NIXL_WRITE, blocks({0}), blocks({0}), "near", request, &options));
    near.run(request);
    nixl_notifs_t heard;
    while (heard.empty())
        OK(near.getNotifs(heard));
    CHECK(heard == nixl_notifs_t{{"near", {"self"}}} && block_is(0, 15));
    OK(near.releaseXferReq(request));
}

static void files_are_written_and_looked_up(Agent &near)
{
    std::vector<nixl_backend_t> plugins{"stale"};
    nixl_mem_list_t memory;
    nixl_b_params_t parameters;
    OK(near.getAvailPlugins(plugins));
    CHECK(std::count(plugins.begin(), plugins.end(), "POSIX") == 1);
    for (const std::string &plugin : plugins) {
        OK(near.getPluginParams(plugin, memory, parameters));
        auto has = [&](nixl_mem_t kind) { return std::count(memory.begin(), memory.end(), kind); };
        CHECK(has(DRAM_SEG) == 1 && has(FILE_SEG) + has(OBJ_SEG) <= 1);
    }

    nixl_opt_args_t posix;
    OK(near.createBackend("POSIX", {{"use_aio", "true"}}, posix.backends.emplace_back()));
    OK(near.getBackendParams(posix.backends[0], memory, parameters));
    CHECK(parameters.at("use_aio") == "true");
    CHECK(std::count(memory.begin(), memory.end(), FILE_SEG) == 1);

    char path[] = "/tmp/towline-nixl-XXXXXX";
    int file = mkstemp(path);
    nixl_reg_dlist_t stored(FILE_SEG);
    stored.emplace(0, BLOCK, file, "");
    OK(near.registerMem(stored, &posix));
    nixlXferReqH *request;
    OK(near.createXferReq(NIXL_WRITE, blocks({2}), stored.trim(), "near", request));
    near.run(request);
    OK(near.releaseXferReq(request));
    OK(near.deregisterMem(stored, &posix));
    CHECK(pread(file, pool[3], BLOCK, 0) == BLOCK && block_is(3, 3));

    nixl_reg_dlist_t names(FILE_SEG, 2);
    names[0].metaInfo = path + "-not"s;
    names[1].metaInfo = path;
    std::vector<nixl_query_resp_t> answers;
    REFUSED(near.queryMem(names, answers, nullptr));
    OK(near.queryMem(names, answers, &posix));
    CHECK(answers.size() == 2 && !answers[0] && answers[1]->at("size") == "4096");
    CHECK(!unlink(path) && !close(file));
}

static void bad_input_gives_an_error(Agent &near)
{
    CHECK(throws<std::invalid_argument>([] { nixlAgent("", {}); }));
    CHECK(throws<std::invalid_argument>([] { nixlAgent("a\0b"s, {}); }));

    nixlBackendH *backend;
    nixlDlistH *list;
    nixlXferReqH *request;
    nixlMemViewH view;
    nixl_xfer_telem_t telemetry;
    nixl_mem_list_t memory;
    nixl_b_params_t parameters;
    std::chrono::microseconds time;
    nixl_cost_t method;
    REFUSED(near.postXferReq(nullptr));
    REFUSED(near.getXferStatus(nullptr));
    REFUSED(near.getXferTelemetry(nullptr, telemetry));
    REFUSED(near.queryXferBackend(nullptr, backend));
    REFUSED(near.estimateXferCost(nullptr, time, time, method));
    REFUSED(near.releaseXferReq(nullptr));
    REFUSED(near.getBackendParams(nullptr, memory, parameters));
    OK(near.releasedDlistH(nullptr));
    near.releaseMemView(nullptr);

    nixl_opt_args_t no_backend;
    no_backend.backends = {nullptr};
    REFUSED(near.registerMem(whole_pool(), &no_backend));
    REFUSED(near.createBackend("UCX", {}, backend));
    GIVES(NIXL_ERR_NOT_FOUND, near.createBackend("ucx", {}, backend));
    GIVES(NIXL_ERR_NOT_FOUND, near.getPluginParams("", memory, parameters));

    nixl_reg_dlist_t nowhere(nixl_mem_t(7));
    nowhere.addDesc(whole_pool()[0]);
    CHECK(near.registerMem(nowhere) < 0 && near.deregisterMem(nowhere) < 0);
    CHECK(near.prepXferDlist(nowhere.trim(), list) < 0 && !list);
    CHECK(near.createXferReq(NIXL_READ, blocks({0}), nowhere.trim(), "far", request) < 0);
    CHECK(near.prepMemView(nowhere.trim(), view) < 0);
    REFUSED(near.createXferReq(nixl_xfer_op_t(2), blocks({0}), blocks({0}), "far", request));
    GIVES(NIXL_ERR_NOT_FOUND,
          near.createXferReq(NIXL_READ, blocks({0}), blocks({0}), "x", request));
    GIVES(NIXL_ERR_NOT_FOUND, near.genNotif("x", ""));
    GIVES(NIXL_ERR_NOT_FOUND, near.invalidateRemoteMD("x"));
    REFUSED(near.invalidateRemoteMD("far\0x"s));

    std::string metadata, name;
    OK(near.getLocalPartialMD(whole_pool(), metadata));
    REFUSED(near.loadRemoteMD(metadata, name));
    GIVES(NIXL_ERR_MISMATCH, near.loadRemoteMD("", name));
    GIVES(NIXL_ERR_MISMATCH, near.loadRemoteMD(metadata.substr(0, metadata.size() / 2), name));
    CHECK(name.empty());
}

static void a_running_request_ends_with_its_peer(Agent &near, pid_t far)
{
    int state;
    CHECK(!kill(far, SIGSTOP) && waitpid(far, &state, WUNTRACED) == far);
    nixlXferReqH *request;
    nixl_opt_args_t options = notifying("never");
    nixl_xfer_telem_t telemetry;
    OK(near.createXferReq(NIXL_READ, blocks({0}), blocks({0}), "far", request));
    GIVES(NIXL_IN_PROG, near.postXferReq(request));
    GIVES(NIXL_ERR_REPOST_ACTIVE, near.postXferReq(request));
    GIVES(NIXL_ERR_REPOST_ACTIVE, near.postXferReq(request, &options));
    GIVES(NIXL_IN_PROG, near.getXferTelemetry(request, telemetry));

    CHECK(!kill(far, SIGKILL) && waitpid(far, &state, 0) == far);
    GIVES(NIXL_ERR_REMOTE_DISCONNECT, near.wait(request));
    GIVES(NIXL_ERR_NOT_FOUND, near.checkRemoteMD("far", blocks({})));
    OK(near.releaseXferReq(request));
}

int main()
{
    setenv("TOWLINE_INTERFACES", "lo", 1);
    setenv("TOWLINE_CMA", "off", 1); /* or a READ from a stopped process would finish */
    uint16_t port = reserve_port();
    int ready[2];
    CHECK(!pipe(ready));
    pid_t far = fork();
    CHECK(far >= 0);
    if (far == 0)
        be_far(port, ready[1]);
    close(ready[1]);

    containers_hold_what_they_are_given();
    nixlAgentConfig config;
    config.captureTelemetry = true;
    Agent near("near", config);
    char byte;
    CHECK(read(ready[0], &byte, 1) == 1);
    agents_meet_through_a_listener(near, port);
    prepared_lists_move_the_chosen_blocks(near);
    options_replace_a_requests_notification(near);
    an_agent_notifies_itself_by_writing_a_list_onto_itself(near);
    files_are_written_and_looked_up(near);
    bad_input_gives_an_error(near);
    a_running_request_ends_with_its_peer(near, far);
    OK(near.deregisterMem(whole_pool()));
    std::puts("passed");
}
