#include "doctor/doctor.h"

#include "agent/options.h"
#include "commands.h"
#include "flags.h"

#include <stdlib.h>

static const char help[] =
    "Usage: towline doctor [--peer HOST:PORT | --listen [HOST:]PORT] [--timeout TIME] [--json]\n"
    "\n"
    "Shows what is available with this environment's TOWLINE_* settings, what is not and why, and\n"
    "moves checked data to a second process over each path. Exits with 1 if something failed.\n"
    "\n"
    "  --peer HOST:PORT      Test the way to an agent that listens there, or to another doctor, "
    "and\n"
    "                        say what to change. An agent's memory is never written.\n"
    "  --listen [HOST:]PORT  Be that other doctor, until interrupted\n"
    "  --timeout TIME        How long to wait for each answer (3s)\n"
    "  --json                Print JSON, with each finding in full";

struct request {
    char *peer, *listen;
    uint64_t timeout, as_json, wants_help;
};

static tl_status read_request(struct request *request, int argc, char **argv)
{
    struct flag flags[] = {{"peer", FLAG_TEXT, .text = &request->peer},
                           {"listen", FLAG_TEXT, .text = &request->listen},
                           {"timeout", FLAG_DURATION, &request->timeout, "3s"},
                           {"json", FLAG_SWITCH, &request->as_json},
                           {"help", FLAG_SWITCH, &request->wants_help},
                           {0}};
    tl_status status = flags_read((struct flag *const[]){flags, NULL}, argc, argv);
    if (!status && request->peer && request->listen)
        return FAIL(TL_ERR_INVALID, "give --listen on one host, and --peer on the other");
    if (!status && (request->timeout < 10 * MILLISECOND || request->timeout > 3600 * SECOND))
        return FAIL(TL_ERR_INVALID, "--timeout: choose from 10ms to 60m");
    return status;
}

static int examine(struct doctor *doctor, const struct request *request)
{
    check_variables(doctor);
    if (request->listen)
        return doctor->can_start ? serve_doctors(doctor, request->listen)
                                 : finish_report(doctor, false);
    if (doctor->can_start && !request->peer)
        check_shared_settings(doctor);
    drop_shared_settings();
    if (!request->peer)
        check_machine(doctor);
    else if (doctor->can_start)
        check_peer(doctor, request->peer);
    return finish_report(doctor, request->peer);
}

int doctor_command(int argc, char **argv)
{
    struct request request = {0};
    if (read_request(&request, argc, argv))
        return complain("doctor", EXIT_USAGE);
    if (request.wants_help) {
        puts(help);
        return EXIT_SUCCESS;
    }
    struct doctor doctor = {
        .timeout = (int64_t)request.timeout, .as_json = request.as_json, .findings = json_array()};
    if (!doctor.as_json)
        printf("Towline %s\n\n", tl_version());
    int status = examine(&doctor, &request);
    options_free(&doctor.options);
    json_decref(doctor.findings);
    return status;
}
