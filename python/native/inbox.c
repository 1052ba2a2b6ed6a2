/* An agent's calls that take notifications.
 *
 * The library cannot take a notification back, and its sender was told that it arrived. So any that
 * an exception kept from the caller wait here, and the next call hands them out first.
 */
#include "native.h"

#include <utlist.h>

#define TAKE_BATCH 64
#define MOST_TAKEN 65536 /* so that a sender as fast as the reader cannot hold a call for ever */

/* Notifications of the library's, of which those from `first` on are not yet Python objects. */
struct taken {
    struct taken *next;
    PyObject *agent;
    size_t first, count;
    tl_notification *at[TAKE_BATCH];
};

/* The library's descriptor knows nothing of what waits here, so the agent notifies itself. No peer
 * can forge that message, which is the address of the library's agent. */
static void wake_pollers(PyObject *agent)
{
    tl_agent *const *own = &HANDLE(agent)->as_agent;
    AGENT(agent)->has_leftovers = true;
    if (AGENT(agent)->has_descriptor)
        RUN_WITHOUT_GIL(tl_notify(tl_agent_self(*own), own, sizeof(tl_agent *), NULL));
}

static bool is_wake_up(PyObject *agent, const tl_notification *notification)
{
    tl_agent *const *own = &HANDLE(agent)->as_agent;
    return notification->size == sizeof(tl_agent *) &&
           !memcmp(notification->message, own, sizeof(tl_agent *)) &&
           !strcmp(notification->sender, tl_peer_name(tl_agent_self(*own)));
}

/* The latest sender's name, which a run of notifications shares as one Python string. */
struct sender {
    PyObject *text;
    char name[TL_MAX_NAME + 1];
};

static PyObject *sender_text(struct sender *latest, const char *name)
{
    if (!latest->text || strcmp(latest->name, name) != 0) {
        Py_XDECREF(latest->text);
        latest->text = text_from(name);
        *stpncpy(latest->name, name, TL_MAX_NAME) = '\0';
    }
    return Py_XNewRef(latest->text);
}

static bool append(PyObject *list, const tl_notification *notification, struct sender *latest)
{
    PyObject *sender = sender_text(latest, notification->sender);
    PyObject *message =
        sender ? PyBytes_FromStringAndSize(notification->message, (Py_ssize_t)notification->size)
               : NULL;
    PyObject *entry = message ? PyStructSequence_New(notification_type) : NULL;
    if (!entry) {
        Py_XDECREF(sender);
        Py_XDECREF(message);
        return false;
    }
    PyStructSequence_SetItem(entry, 0, sender);
    PyStructSequence_SetItem(entry, 1, message);
    bool ok = PyList_Append(list, entry) == 0;
    Py_DECREF(entry);
    return ok;
}

static bool convert(struct taken *taken, PyObject *list)
{
    struct sender latest;
    latest.text = NULL;
    for (; taken->first < taken->count; taken->first++) {
        tl_notification *notification = taken->at[taken->first];
        if (!is_wake_up(taken->agent, notification) && !append(list, notification, &latest))
            break;
        tl_notification_release(notification);
    }
    Py_XDECREF(latest.text);
    return taken->first == taken->count;
}

static void discard(struct taken *taken)
{
    while (taken->first < taken->count)
        tl_notification_release(taken->at[taken->first++]);
}

static void set_aside(struct taken *taken)
{
    struct taken *copy = malloc(sizeof *copy);
    if (!copy) {
        discard(taken);
        return;
    }
    *copy = *taken;
    Py_BEGIN_CRITICAL_SECTION(taken->agent);
    LL_APPEND(AGENT(taken->agent)->unconverted, copy);
    Py_END_CRITICAL_SECTION();
    wake_pollers(taken->agent);
}

static bool move_leftovers(struct agent *agent, PyObject *list)
{
    if (agent->returned && PyList_SetSlice(list, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, agent->returned))
        return false;
    Py_CLEAR(agent->returned);
    agent->has_leftovers = false;
    /* Each batch is unlinked first, because converting can run a finaliser that comes here too. */
    for (struct taken *taken; (taken = agent->unconverted); free(taken)) {
        agent->unconverted = taken->next;
        if (!convert(taken, list)) {
            LL_PREPEND(agent->unconverted, taken);
            agent->has_leftovers = true;
            return false;
        }
    }
    return true;
}

static bool take_leftovers(PyObject *agent, PyObject *list)
{
    bool ok;
    Py_BEGIN_CRITICAL_SECTION(agent);
    ok = move_leftovers(AGENT(agent), list);
    Py_END_CRITICAL_SECTION();
    return ok;
}

/* Succeeds with none taken if leftovers wait, since those are older. */
static tl_status attempt_take(void *argument, int64_t timeout)
{
    struct taken *taken = argument;
    taken->first = taken->count = 0;
    return AGENT(taken->agent)->has_leftovers
               ? TL_OK
               : tl_notification_take(HANDLE(taken->agent)->as_agent, timeout, taken->at,
                                      TAKE_BATCH, &taken->count);
}

static bool take_all(PyObject *agent, PyObject *list, int64_t timeout)
{
    struct taken taken;
    taken.agent = agent;
    for (;;) {
        tl_status status;
        bool has_some = PyList_Size(list);
        if (!wait_interruptibly(attempt_take, &taken, has_some ? 0 : timeout, &status))
            return false;
        if (status)
            return status == TL_PENDING || has_some || raise_status(status);
        if (!taken.count && !take_leftovers(agent, list))
            return false;
        if (!convert(&taken, list)) {
            set_aside(&taken);
            return false;
        }
        Py_ssize_t size = PyList_Size(list);
        if (size >= MOST_TAKEN || (size && taken.count && taken.count < TAKE_BATCH))
            return true;
    }
}

PyObject *inbox_take_into(PyObject *agent, PyObject *const *args, Py_ssize_t count)
{
    int64_t timeout;
    if (count != 2 || !PyList_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a list and a timeout");
    if (!parse_timeout(args[1], &timeout))
        return NULL;
    if (take_all(agent, args[0], timeout))
        Py_RETURN_NONE;
    /* Handing out those that fit is what frees memory for the rest. */
    if (!PyList_Size(args[0]) || !PyErr_ExceptionMatches(PyExc_MemoryError))
        return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

PyObject *inbox_put_back(PyObject *agent, PyObject *list)
{
    Py_ssize_t count = PyList_Size(list);
    if (count <= 0)
        return count ? NULL : Py_NewRef(Py_None);
    int failed = 0;
    Py_BEGIN_CRITICAL_SECTION(agent);
    if (AGENT(agent)->returned)
        failed = PyList_SetSlice(AGENT(agent)->returned, 0, 0, list);
    else
        AGENT(agent)->returned = Py_NewRef(list);
    Py_END_CRITICAL_SECTION();
    wake_pollers(agent);
    return failed ? NULL : Py_NewRef(Py_None);
}

PyObject *inbox_descriptor(PyObject *agent, PyObject *Py_UNUSED(unused))
{
    int fd;
    tl_status status = WITHOUT_GIL(tl_notification_fd(HANDLE(agent)->as_agent, &fd));
    if (status)
        return raise_status(status);
    if (!atomic_exchange(&AGENT(agent)->has_descriptor, true) && AGENT(agent)->has_leftovers)
        wake_pollers(agent);
    return PyLong_FromLong(fd);
}

void inbox_free(PyObject *agent)
{
    Py_CLEAR(AGENT(agent)->returned);
    for (struct taken *taken; (taken = AGENT(agent)->unconverted); free(taken)) {
        AGENT(agent)->unconverted = taken->next;
        discard(taken);
    }
}
