/* The C++ side of test_nixl_cxx.py. It prints its metadata and the address of its pool, and then
 * reads the pool of the agent whose metadata and address it was given, and writes it back reversed.
 * Metadata is in hexadecimal. */

#include <cstdio>
#include <cstdlib>
#include <nixl.h>
#include <unistd.h>

static unsigned char pool[1 << 16];

static void check(nixl_status_t status)
{
    if (status < 0)
        std::exit(1);
}

static void move(nixlAgent &agent, nixl_xfer_op_t operation, const std::string &peer,
                 uintptr_t address, const nixl_opt_args_t *options)
{
    nixl_xfer_dlist_t ours(DRAM_SEG), theirs(DRAM_SEG);
    ours.addDesc({reinterpret_cast<uintptr_t>(pool), sizeof pool, 0});
    theirs.addDesc({address, sizeof pool, 0});
    nixlXferReqH *request;
    check(agent.createXferReq(operation, ours, theirs, peer, request, options));
    nixl_status_t status = agent.postXferReq(request);
    while (status == NIXL_IN_PROG)
        status = agent.getXferStatus(request);
    check(status);
    check(agent.releaseXferReq(request));
}

int main(int, char **arguments)
{
    nixlAgent agent("cxx", nixlAgentConfig(true));
    nixlBackendH *backend;
    nixl_reg_dlist_t memory(DRAM_SEG);
    memory.addDesc({reinterpret_cast<uintptr_t>(pool), sizeof pool, 0, ""});
    check(agent.createBackend("UCX", {}, backend));
    check(agent.registerMem(memory));

    std::string ours, theirs, peer;
    check(agent.getLocalMD(ours));
    for (unsigned char byte : ours)
        std::printf("%02x", byte);
    std::printf(" %zu\n", memory[0].addr);
    std::fflush(stdout);

    unsigned byte;
    for (const char *digits = arguments[1]; std::sscanf(digits, "%2x", &byte) == 1; digits += 2)
        theirs.push_back(static_cast<char>(byte));
    check(agent.loadRemoteMD(theirs, peer));
    uintptr_t address = std::strtoull(arguments[2], nullptr, 10);
    nixl_opt_args_t options;
    options.notif = "reversed";
    move(agent, NIXL_READ, peer, address, nullptr);
    std::reverse(std::begin(pool), std::end(pool));
    move(agent, NIXL_WRITE, peer, address, &options);

    nixl_notifs_t heard;
    for (; heard[peer].empty(); usleep(1000))
        check(agent.getNotifs(heard));
    std::puts(heard[peer][0].c_str());
    std::fflush(stdout);
    return std::getchar() != EOF;
}
