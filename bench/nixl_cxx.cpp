/* Times making and posting a READ of scattered blocks from another process: through whichever
 * libnixl.so the loader finds, and through Towline's C API. The two take turns, and each figure is
 * a median. A library whose progress thread spins slows the C API too, so compare the C++ columns
 * of separate runs. */

#include <nixl.h>
#include <towline/towline.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <numeric>
#include <random>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

using Clock = std::chrono::steady_clock;

constexpr size_t BLOCK = 512, MOST_BLOCKS = 16384, POOL_BLOCKS = 4 * MOST_BLOCKS;
constexpr std::chrono::seconds TIME_PER_ROW(1);

/* Each process has its own, at the same address. The owner's blocks start with their numbers. */
alignas(4096) static int pool[POOL_BLOCKS][BLOCK / sizeof(int)];
static const auto POOL_START = reinterpret_cast<uintptr_t>(pool);

static void require(bool holds, const char *failure)
{
    if (!holds) {
        std::fprintf(stderr, "%s\n", failure);
        std::_Exit(1);
    }
}

static void check(nixl_status_t status)
{
    if (status < 0)
        require(false, nixlEnumStrings::statusStr(status).c_str());
}

static void check(tl_status status)
{
    if (status != TL_OK)
        require(false, tl_last_error());
}

/* On a shared core, a post that wakes the owner's thread would be charged for that thread's work.
 */
static void keep_to_half_the_cores(bool first_half)
{
    cpu_set_t cores;
    require(!sched_getaffinity(0, sizeof cores, &cores), "cannot list the cores");
    int count = CPU_COUNT(&cores);
    require(count >= 2, "this benchmark needs two cores");
    for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && (seen++ < count / 2) != first_half)
            CPU_CLR(core, &cores);
    require(!sched_setaffinity(0, sizeof cores, &cores), "cannot choose cores");
}

struct Agents {
    nixlAgent nixl;
    tl_agent *towline;

    Agents(const char *name, bool progresses) : nixl(name, nixlAgentConfig(progresses))
    {
        nixlBackendH *backend;
        nixl_reg_dlist_t memory(DRAM_SEG);
        memory.addDesc({POOL_START, sizeof pool, 0, ""});
        check(nixl.createBackend("UCX", {}, backend));
        check(nixl.registerMem(memory));
        tl_region_id region;
        check(tl_agent_create(name, nullptr, 0, &towline));
        check(tl_register(towline, pool, sizeof pool, 0, nullptr, &region));
    }
};

static void send_blob(FILE *channel, const void *bytes, size_t size)
{
    std::fwrite(&size, sizeof size, 1, channel);
    std::fwrite(bytes, 1, size, channel);
    std::fflush(channel);
}

static std::string receive_blob(FILE *channel)
{
    size_t size;
    require(std::fread(&size, sizeof size, 1, channel) == 1, "the owner has failed");
    std::string bytes(size, '\0');
    require(std::fread(bytes.data(), size, 1, channel) == 1, "the owner has failed");
    return bytes;
}

[[noreturn]] static void own(FILE *channel)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (size_t block = 0; block < POOL_BLOCKS; block++)
        pool[block][0] = static_cast<int>(block);
    Agents agents("owner", true);
    std::string metadata;
    check(agents.nixl.getLocalMD(metadata));
    send_blob(channel, metadata.data(), metadata.size());
    void *bytes;
    size_t size;
    check(tl_metadata_export(agents.towline, &bytes, &size));
    send_blob(channel, bytes, size);
    for (;;)
        pause();
}

/* One side of a request: some blocks of a pool, in the forms that each API takes. */
struct Side {
    tl_peer *owner;
    nixlDlistH *nixl_pool;
    tl_layout *towline_pool;
    std::vector<int> indices;
    nixl_xfer_dlist_t descs{DRAM_SEG};

    Side(nixlAgent &agent, const char *name, tl_peer *peer) : owner(peer)
    {
        for (size_t block = 0; block < POOL_BLOCKS; block++)
            descs.addDesc({POOL_START + block * BLOCK, BLOCK, 0});
        check(agent.prepXferDlist(name, descs, nixl_pool));
        towline_pool = layout(false);
    }

    void choose(size_t count, std::mt19937 &random)
    {
        indices.resize(POOL_BLOCKS);
        std::iota(indices.begin(), indices.end(), 0);
        std::shuffle(indices.begin(), indices.end(), random);
        indices.resize(count);
        descs.clear();
        for (int index : indices)
            descs.addDesc({POOL_START + index * BLOCK, BLOCK, 0});
    }

    tl_layout *layout(bool is_prepared) const
    {
        static const uint64_t by_address = TL_BY_ADDRESS, one = 1;
        constexpr ptrdiff_t step = sizeof(nixlBasicDesc);
        tl_column sizes{&descs[0].len, step};
        tl_run_columns columns{{&by_address}, {&descs[0].addr, step}, sizes, sizes, {&one}};
        tl_layout *made;
        check(is_prepared
                  ? tl_layout_select(towline_pool, indices.data(), indices.size(), TL_INT32, &made)
                  : tl_layout_from_columns(owner, &columns, descs.descCount(), &made));
        return made;
    }
};

struct Moments {
    Clock::time_point made, posted;
};

/* These two return once the request has ended, and has been released. */

static Moments read_in_cxx(nixlAgent &agent, const Side &ours, const Side &theirs, bool is_prepared)
{
    nixlXferReqH *request;
    check(is_prepared ? agent.makeXferReq(NIXL_READ, ours.nixl_pool, ours.indices, theirs.nixl_pool,
                                          theirs.indices, request)
                      : agent.createXferReq(NIXL_READ, ours.descs, theirs.descs, "owner", request));
    Clock::time_point made = Clock::now();
    nixl_status_t status = agent.postXferReq(request);
    Clock::time_point posted = Clock::now();
    while (status == NIXL_IN_PROG)
        status = agent.getXferStatus(request);
    check(status);
    check(agent.releaseXferReq(request));
    return {made, posted};
}

static Moments read_in_c(const Side &ours, const Side &theirs, bool is_prepared)
{
    tl_layout *source = theirs.layout(is_prepared), *destination = ours.layout(is_prepared);
    tl_transfer *transfer;
    check(tl_transfer_create(source, destination, &transfer));
    tl_layout_release(source);
    tl_layout_release(destination);
    Clock::time_point made = Clock::now();
    check(tl_transfer_post(transfer));
    Clock::time_point posted = Clock::now();
    tl_status status;
    while ((status = tl_transfer_wait(transfer, 0)) == TL_PENDING) {
    }
    check(status);
    tl_transfer_release(transfer);
    return {made, posted};
}

struct Samples {
    std::vector<double> made, posted, ended; /* microseconds from the start */

    template <class Read> void take(const Side &ours, const Side &theirs, Read read)
    {
        using Microseconds = std::chrono::duration<double, std::micro>;
        for (int index : ours.indices)
            pool[index][0] = -1;
        Clock::time_point start = Clock::now();
        Moments moments = read();
        ended.push_back(Microseconds(Clock::now() - start).count());
        made.push_back(Microseconds(moments.made - start).count());
        posted.push_back(Microseconds(moments.posted - start).count());
        for (size_t at = 0; at < ours.indices.size(); at++)
            require(pool[ours.indices[at]][0] == theirs.indices[at], "a block has the wrong data");
    }
};

static double median(std::vector<double> &values)
{
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

static void measure(nixlAgent &agent, const Side &ours, const Side &theirs, bool is_prepared)
{
    Samples cxx, c;
    for (auto end = Clock::now() + TIME_PER_ROW; Clock::now() < end;) {
        /* The first requests of a turn wake the threads of its API. */
        for (int turn = 0; turn < 16; turn++)
            cxx.take(ours, theirs, [&] { return read_in_cxx(agent, ours, theirs, is_prepared); });
        for (int turn = 0; turn < 16; turn++)
            c.take(ours, theirs, [&] { return read_in_c(ours, theirs, is_prepared); });
    }
    std::printf("| %s | %zu | %.2f | %.2f | %.2f | %.2f | %.2f | %.1f | %.1f |\n",
                is_prepared ? "makeXferReq" : "createXferReq", ours.indices.size(),
                median(cxx.made), median(c.made), median(cxx.posted), median(c.posted),
                median(cxx.posted) / median(c.posted), median(cxx.ended), median(c.ended));
    std::fflush(stdout);
}

int main()
{
    int channel[2];
    require(!pipe(channel), "cannot make a pipe");
    pid_t child = fork();
    require(child >= 0, "cannot fork");
    keep_to_half_the_cores(child == 0);
    if (child == 0)
        own(fdopen(channel[1], "w"));
    close(channel[1]);

    Agents agents("reader", false);
    FILE *from_owner = fdopen(channel[0], "r");
    std::string name;
    check(agents.nixl.loadRemoteMD(receive_blob(from_owner), name));
    std::string metadata = receive_blob(from_owner);
    tl_peer *owner;
    check(tl_peer_add(agents.towline, metadata.data(), metadata.size(), &owner));
    Side ours(agents.nixl, NIXL_INIT_AGENT, tl_agent_self(agents.towline));
    Side theirs(agents.nixl, "owner", owner);

    Dl_info library;
    require(dladdr(dlsym(RTLD_DEFAULT, "_ZN9nixlAgentD1Ev"), &library), "cannot find libnixl.so");
    std::printf(
        "\n%s; blocks of %zu B; microseconds from the start\n\n"
        "| Request | Blocks | Made, C++ | C | Posted, C++ | C | Ratio | Released, C++ | C |\n"
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|\n",
        library.dli_fname, BLOCK);
    std::mt19937 random(1);
    for (size_t count : {size_t{1}, size_t{16}, MOST_BLOCKS}) {
        ours.choose(count, random);
        theirs.choose(count, random);
        for (bool is_prepared : {true, false})
            measure(agents.nixl, ours, theirs, is_prepared);
    }
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    std::_Exit(0); /* NVIDIA's library can crash while it is torn down here */
}
