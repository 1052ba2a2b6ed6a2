/* Copies within one agent, with every host header included from C++. */
#include <cstdio>
#include <initializer_list>
#include <memory>
#include <towline/directory.h>
#include <towline/metrics.h>
#include <towline/towline.h>

#ifdef HAVE_TOWLINE_DEVICE
#include <towline/device/view_layout.h>
static_assert(sizeof(tl_view_element) == 24, "the device headers are usable");
#define WITH "with"
#else
#define WITH "without"
#endif

int main()
{
    char words[2][8] = {"copied", "missed"};
    tl_agent *made = nullptr;
    tl_status status = tl_agent_create("consumer", nullptr, 0, &made);
    std::unique_ptr<tl_agent, decltype(&tl_agent_release)> agent(made, tl_agent_release);

    tl_region_id region;
    tl_run both = {};
    both.size = both.stride = sizeof *words;
    both.count = 2;
    tl_layout *all = nullptr, *first = nullptr, *second = nullptr;
    tl_transfer *transfer = nullptr;
    bool failed = status || tl_register(made, words, sizeof words, 0, nullptr, &region) ||
                  tl_layout_create(tl_agent_self(made), region, &both, 1, &all) ||
                  tl_layout_slice(all, 0, 1, 1, &first) || tl_layout_slice(all, 1, 1, 1, &second) ||
                  tl_transfer_create(first, second, &transfer) || tl_transfer_post(transfer) ||
                  tl_transfer_wait(transfer, TL_FOREVER);
    std::printf("%s, " WITH " the device headers\n", failed ? tl_last_error() : words[1]);

    tl_transfer_release(transfer);
    for (tl_layout *layout : {all, first, second})
        tl_layout_release(layout);
    return failed;
}
