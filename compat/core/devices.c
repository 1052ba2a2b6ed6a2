/* Interfaces and RDMA NICs, from a list in UCX's syntax: names, "all", or "^" and those to leave
 * out. A name may have one range, as in "mlx5_[0-3]:1". */
#include "agent.h"
#include "settings.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <strings.h>
#include <unistd.h>

#define SEPARATORS ", \t\r\n"
#define MOST_IN_RANGE 1000

/* Names with commas between them, as Towline's options take them. */
struct names {
    char *text; /* NULL if there are none */
    size_t size;
    bool *is_incomplete;
};

struct choice {
    const char *folder; /* of the host's RDMA devices */
    struct names names;
    bool leaves_out;
};

static void add(struct names *names, const char *name)
{
    char *longer = realloc(names->text, names->size + strlen(name) + 2);
    if (longer)
        names->size += (size_t)sprintf((names->text = longer) + names->size, "%s%s",
                                       names->size ? "," : "", name);
    else
        *names->is_incomplete = true;
}

static bool next_name(const char **list, char name[NAME_MAX + 1])
{
    *list += strspn(*list, SEPARATORS);
    size_t size = strcspn(*list, SEPARATORS);
    snprintf(name, NAME_MAX + 1, "%.*s", (int)size, *list);
    *list += size;
    return size;
}

#define FOR_EACH_NAME(name, list) \
    for (const char *rest_##name = (list) ?: ""; next_name(&rest_##name, name);)

/* A port, as in "mlx5_0:1", does not matter. */
static bool has(const struct names *names, const char *wanted, bool ignores_port)
{
    char name[NAME_MAX + 1];
    FOR_EACH_NAME (name, names->text) {
        if (ignores_port)
            *strchrnul(name, ':') = '\0';
        if (!strcmp(name, wanted))
            return true;
    }
    return false;
}

static void add_expanded(struct names *names, const char *name)
{
    const char *open = strrchr(name, '[');
    char *dash = NULL, *close = NULL, each[2 * NAME_MAX];
    unsigned long first = open ? strtoul(open + 1, &dash, 10) : 0;
    unsigned long last = dash && *dash == '-' ? strtoul(dash + 1, &close, 10) : 0;
    if (!close || *close != ']' || first > last || last >= MOST_IN_RANGE) {
        add(names, name);
        return;
    }
    for (; first <= last; first++) {
        snprintf(each, sizeof each, "%.*s%lu%s", (int)(open - name), name, first, close + 1);
        add(names, each);
    }
}

static void parse(const char *devices, struct choice *choice)
{
    const char *list = trimmed(devices).bytes;
    list += choice->leaves_out = *list == '^';
    char name[NAME_MAX + 1];
    FOR_EACH_NAME (name, is_one_of(trimmed(list), "all") ? NULL : list)
        add_expanded(&choice->names, name);
}

/* Adds the names in a folder, sorted. False if there is no such folder. */
static bool add_entries(struct names *names, const char *path)
{
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; free(entries[i++])) {
        if (*entries[i]->d_name != '.')
            add(names, entries[i]->d_name);
    }
    if (count >= 0)
        free((void *)entries);
    return count >= 0;
}

static const char *card_path(const struct choice *choice, const char *name, const char *below,
                             char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%.*s/device%s", choice->folder, (int)strcspn(name, ":"), name,
             below);
    return path;
}

static bool is_card(const struct choice *choice, const char *name)
{
    char path[PATH_MAX];
    return !access(card_path(choice, name, "", path), F_OK);
}

/* Adds the RDMA NICs that the list allows. False if it does not narrow the choice. */
static bool choose_cards(const struct choice *choice, struct names *chosen)
{
    struct names entries = {.is_incomplete = chosen->is_incomplete};
    add_entries(&entries, choice->folder);
    bool narrows = false;
    char name[NAME_MAX + 1];
    FOR_EACH_NAME (name, entries.text) {
        if (!is_card(choice, name))
            continue;
        if (!choice->leaves_out || has(&choice->names, name, true))
            narrows = choice->names.text;
        else
            add(chosen, name);
    }
    free(entries.text);
    FOR_EACH_NAME (name, choice->leaves_out ? NULL : choice->names.text) {
        if (is_card(choice, name))
            add(chosen, name);
    }
    return narrows;
}

/* Whether the option `interfaces` takes the name: an interface that is up with an address other
 * than a link-local one, or such an address. */
static bool is_usable(const struct ifaddrs *all, const char *name)
{
    for (; all; all = all->ifa_next) {
        const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)all->ifa_addr;
        int family = v6 ? all->ifa_addr->sa_family : AF_UNSPEC;
        if (!(all->ifa_flags & IFF_UP) ||
            (family != AF_INET && (family != AF_INET6 || IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr))))
            continue;
        char address[NI_MAXHOST] = "";
        if (strpbrk(name, ".:"))
            getnameinfo(all->ifa_addr, family == AF_INET ? sizeof(struct sockaddr_in) : sizeof *v6,
                        address, sizeof address, NULL, 0, NI_NUMERICHOST);
        if (!strcasecmp(name, all->ifa_name) || !strcasecmp(name, address) ||
            !strcasecmp(name, "all"))
            return true;
    }
    return false;
}

static void add_others(const struct ifaddrs *addresses, struct names *usable,
                       const struct names *named)
{
    struct if_nameindex *all = if_nameindex();
    for (const struct if_nameindex *each = all; each && each->if_name; each++) {
        if (!has(named, each->if_name, false) && is_usable(addresses, each->if_name))
            add(usable, each->if_name);
    }
    if (all)
        if_freenameindex(all);
}

static void choose_interfaces(const struct choice *choice, const char *setting, bool has_cards,
                              struct options *options)
{
    struct names named = {.is_incomplete = &options->is_incomplete}, usable = named,
                 missing = named;
    char name[NAME_MAX + 1], path[PATH_MAX];
    FOR_EACH_NAME (name, choice->names.text) { /* an RDMA device stands for its card's interfaces */
        if (!add_entries(&named, card_path(choice, name, "/net", path)))
            add(&named, name);
    }
    struct ifaddrs *addresses = NULL;
    getifaddrs(&addresses); /* a failure leaves nothing usable, which is warned of below */
    if (choice->leaves_out)
        add_others(addresses, &usable, &named);
    FOR_EACH_NAME (name, choice->leaves_out ? NULL : named.text)
        add(is_usable(addresses, name) ? &usable : &missing, name);
    if (addresses)
        freeifaddrs(addresses);
    /* On InfiniBand without IP, the link goes over any interface. */
    if (usable.text || !has_cards || choice->leaves_out) {
        if (missing.text)
            log_line(TL_LOG_WARN, "%s: %s is not up with an IP address; %s%s", setting,
                     missing.text, usable.text ? "using " : "only this host can be reached",
                     usable.text ?: "");
        options_add(options, "interfaces", usable.text ?: "lo");
    }
    free(named.text);
    free(usable.text);
    free(missing.text);
}

const char *devices_chosen(const tl_option *parameters, size_t count)
{
    return parameter(parameters, count, "device_list")
               ?: parameter(parameters, count, "ucx_devices");
}

void devices_choose(const tl_option *parameters, size_t count, const char *rdma_folder,
                    struct options *options)
{
    const char *given = devices_chosen(parameters, count);
    struct names cards = {.is_incomplete = &options->is_incomplete};
    struct choice choice = {rdma_folder, cards};
    parse(given ?: secure_getenv("UCX_NET_DEVICES"), &choice);
    if (!choice.names.text)
        return;
    bool narrows = choose_cards(&choice, &cards);
    if (given || !settings_has_own("INTERFACES"))
        choose_interfaces(&choice, given ? "device_list" : "UCX_NET_DEVICES", cards.text, options);
    if (narrows && !settings_has_own("RDMA_DEVICES")) {
        options_add(options, "rdma_devices", cards.text);
        if (!cards.text && !settings_has_own("TRANSPORTS"))
            options_add(options, "transports", "shm,tcp");
    }
    free(cards.text);
    free(choice.names.text);
}
