"""Counters, the Prometheus endpoint, and NIXL's telemetry variables."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from nixl_support import BLOCK, Pair, start_target, until
from processes import PATIENCE, need_plugin, run_script
from remote import Process
from servers import free_port, program

import nixl
import towline


def get(port, path="/metrics"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    with contextlib.closing(connection):
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def value_of(text, name):
    (line,) = (line for line in text.splitlines() if line.startswith(name + "{"))
    return float(line.rpartition(" ")[2])


def test_each_outcome_is_counted(transport, agent, remote, peer):
    ours, theirs = agent.register(bytearray(100)), peer["pool"][:100]
    agent.read(theirs, into=ours).wait()
    agent.write(ours, into=theirs, notify=b"done").wait()
    remote.evaluate("region.deregister()")
    with pytest.raises(towline.StaleError):
        agent.read(theirs, into=ours).wait()
    found = {entry.operation: entry for entry in agent.metrics.traffic()}
    reads = found["read"]
    assert (reads.peer, reads.transport) == ("far", transport)
    assert (reads.requests, reads.failures, reads.nbytes) == (2, 1, 100)
    assert reads.errors == {"stale": 1}
    (bound,) = (bound for bound, count in reads.durations.items() if count)
    assert bound / 2 < reads.seconds <= bound
    assert (found["write"].requests, found["write"].nbytes) == (1, 100)
    assert [
        (entry.peer, entry.operation, entry.requests, entry.failures, entry.nbytes)
        for entry in remote.evaluate("agent.metrics.traffic()")
    ] == [("near", "served_read", 2, 1, 100), ("near", "served_write", 1, 0, 100)]
    assert 'cause="stale"} 1\n' in agent.metrics.text()
    assert "agent_tx_bytes" not in agent.metrics.text()
    assert agent.metrics.fallbacks() == {}
    assert agent.metrics.port is None


def test_time_in_the_queue_is_told_from_time_moving(transport, agent, remote, peer):
    ours, theirs = agent.register(bytearray(100)), peer["pool"][:100]

    def times_after_a_pause():
        remote.freeze()
        transfer = agent.read(theirs, into=ours)
        time.sleep(0.05)
        remote.thaw()
        transfer.wait(PATIENCE)
        text = agent.metrics.text()
        return [value_of(text, f"towline_transfer_{x}_seconds_total") for x in ("queued", "moving")]

    queued, moving = times_after_a_pause()  # it waits for the link
    assert queued >= 0.05
    assert agent.metrics.traffic()[0].queued_seconds == pytest.approx(queued)
    both = times_after_a_pause()  # its request is out, and it waits for the answer
    assert both[1] > moving
    assert sum(both) == pytest.approx(agent.metrics.traffic()[0].seconds)


def test_leases_are_counted_by_how_they_ended(agent):
    blocks = agent.register(bytearray(8))
    used, live, revoked, dropped = (agent.lease(blocks, 600, uses=1) for _ in range(4))
    agent.read(agent.redeem(used.ticket), into=agent.register(bytearray(8))).wait(PATIENCE)
    agent.lease(blocks, 0.001).wait(PATIENCE)
    revoked.revoke()
    del dropped, revoked, used
    text = agent.metrics.text()
    for outcome, count in [("used", 1), ("expired", 1), ("revoked", 2)]:
        assert f'towline_leases_ended_total{{agent="near",outcome="{outcome}"}} {count}\n' in text
    assert (value_of(text, "towline_live_leases"), live.state) == (1, "live")


@pytest.mark.parametrize(
    "form",
    ["{}", " {}\r\n", ":{}", "localhost:{}", "HTTP://127.0.0.1:{}/metrics", "{0}-{0}", "{0} - {0}"],
)
def test_an_address_works_as_people_type_it(form, monkeypatch):
    need_plugin("http")
    port = free_port()
    monkeypatch.setenv("TOWLINE_METRICS", form.format(port))
    with towline.Agent("near") as agent:
        assert agent.metrics.port == port
        assert value_of(get(port), "towline_peers") == 0
        with pytest.raises(ConnectionRefusedError):  # bound to that one address
            socket.create_connection(("127.0.0.2", port))
    with pytest.raises(ConnectionRefusedError):
        get(port)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("on", "give a port"),
        ("localhost", "write a port"),
        ("70000", "65535"),
        ("9001-9000", "rising range"),
        ("::1:9000", "brackets"),
        ("https://localhost:9000", "only http"),
    ],
)
def test_a_bad_address_is_explained(address, cause):
    with pytest.raises(towline.InvalidError, match=cause):
        towline.Agent("near", metrics=address)


def test_agents_share_a_range_but_not_a_port(agent):
    need_plugin("http")
    port = agent.metrics.serve()
    with pytest.raises(towline.InvalidError, match="already"):
        agent.metrics.serve()
    with pytest.raises(towline.SystemCallError, match=f"127.0.0.1:{port}: Address already in use"):
        towline.Agent("second", metrics=port)
    assert towline.Agent("second", metrics=f"{port}-65535").metrics.port > port
    assert towline.Agent("third", metrics="Off").metrics.port is None


def test_a_missing_plugin_is_named(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("TOWLINE_PLUGIN_DIR", str(tmp_path))
    with pytest.raises(towline.UnsupportedError, match=r"towline-http\.so"):
        agent.metrics.serve()


def test_an_endless_request_is_cut_off(agent):
    need_plugin("http")
    port = agent.metrics.serve()
    with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as scraper:
        scraper.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            scraper.sendall(b"x" * (64 << 20))
    assert "towline_peers" in get(port)


def test_an_idle_endpoint_never_wakes(agent):
    need_plugin("http")
    before = set(os.listdir("/proc/self/task"))
    get(agent.metrics.serve())
    (thread,) = set(os.listdir("/proc/self/task")) - before
    status = Path(f"/proc/self/task/{thread}/status")

    def is_still():
        switches = status.read_text().partition("voluntary")[2]
        time.sleep(0.5)
        return status.read_text().endswith(switches)

    assert until(is_still)


def test_a_forked_child_leaves_the_endpoint_alone():
    need_plugin("http")
    script = """
import os, towline
from test_metrics import get
agent = towline.Agent("parent", metrics=0)
port, (hold, release) = agent.metrics.port, os.pipe()
if not os.fork():
    agent.close()
    os.close(release)
    os.read(hold, 1)
    raise SystemExit
assert "towline_peers" in get(port)
agent.close()
print("served")
os.close(release)
assert os.wait()[1] == 0
"""
    assert run_script(script, cwd=Path(__file__).parent) == "served\n"


def test_nixl_variables_serve_nixl_names(monkeypatch):
    need_plugin("http")
    with start_target() as target:
        port = free_port()
        monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "Y")
        monkeypatch.setenv("NIXL_TELEMETRY_EXPORTER", " Prometheus")
        monkeypatch.setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", str(port))
        pair = Pair(target)
        for operation, blocks in (("WRITE", [1, 5]), ("READ", [2])):
            request = pair.request(operation, blocks)
            pair.agent.transfer(request)
            until(lambda request=request: pair.agent.check_xfer_state(request) == "DONE")
        text = get(port)
        assert value_of(text, "agent_tx_bytes_total") == 2 * BLOCK
        assert value_of(text, "agent_rx_last_bytes") == BLOCK
        assert value_of(text, "agent_rx_requests_num_total") == 1
        assert value_of(text, "agent_xfer_time_us_count") == 2
        assert f'{{agent_name="near",hostname="{socket.gethostname()}"}}' in text
        other = nixl.nixl_agent("another rank")
        assert other.agent.engine.metrics.port == port
        text = get(port)
        assert text.count("# TYPE agent_tx_bytes_total ") == 1
        for name in ("near", "another rank"):
            assert f'agent_tx_bytes_total{{agent_name="{name}"' in text
        del other
        assert "another rank" not in get(port)


@contextlib.contextmanager
def prometheus(target, folder):
    """Scrapes that port. Gives a function that answers a query, or None if that fails."""
    port, targets = free_port(), [{"targets": [f"127.0.0.1:{target}"]}]
    job = {"job_name": "a", "scrape_interval": "200ms", "static_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    def query(text):
        time.sleep(0.01)
        with contextlib.suppress(OSError, ValueError, KeyError):
            return json.loads(get(port, f"/api/v1/query?query={quote(text)}"))["data"]["result"]

    command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            yield query
        finally:
            server.kill()


@pytest.mark.cluster
def test_prometheus_takes_the_page(agent, tmp_path):
    need_plugin("http")
    name = 'a"} 1 \\ é,peer="b'
    with towline.Agent(name) as other:
        other.register(bytearray(64), "pool")
        agent.read(agent.connect(other.metadata())["pool"], agent.register(bytearray(64))).wait()
    page = agent.metrics.text().encode()
    subprocess.run([program("promtool"), "check", "metrics"], input=page, check=True)

    with prometheus(agent.metrics.serve(nixl_names=True), tmp_path) as query:
        (found,) = until(lambda: query("towline_transfer_bytes_total"))
        assert (found["metric"]["peer"], found["value"][1]) == (name, "64")
        assert query("agent_rx_bytes_total")[0]["value"][1] == "64"


def do_one_of_everything(agent, other):
    """Leaves a sample in each series of `agent`, but for those of weights and RDMA."""
    ours, theirs = agent.register(bytearray(64)), other.register(bytearray(64))
    peer, gone = agent.connect(other.metadata()), other.register(bytearray(64), "gone")
    lease = agent.lease(ours, 600, uses=1)
    other.read(other.connect(agent.metadata()).redeem(lease.ticket), into=theirs).wait(PATIENCE)
    stale = agent.connect(other.metadata())["gone"]
    agent.read(stale, into=ours).wait(PATIENCE)
    gone.deregister()
    with pytest.raises(towline.StaleError):
        agent.read(stale, into=ours).wait(PATIENCE)
    peer.notify(b"unread")


@pytest.mark.cluster
def test_each_query_of_the_dashboard_finds_data(agent, tmp_path):
    need_plugin("http")
    dashboard = json.loads((Path(__file__).parents[2] / "docs/grafana-dashboard.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    legends = [t["legendFormat"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(series)
        legends.append(f"{{{{{label}}}}}")
    # These two have no sample until a link has fallen back, or a pull has failed.
    rare = re.compile("fallbacks_total|pull_errors_total")
    with towline.Agent("far") as other, prometheus(agent.metrics.serve(), tmp_path) as query:
        do_one_of_everything(agent, other)
        until(lambda: query("rate(towline_transfer_errors_total[1m])"))
        families = set(re.findall(r"# TYPE (\w+)", agent.metrics.text()))
        for text, legend in zip(queries, legends, strict=True):
            assert set(re.findall(r"(towline_\w+?)(?:_bucket|_sum|_count)?\b", text)) <= families
            found = query(re.sub(r"\$\w+", ".*", text.replace("$__rate_interval", "1m")))
            assert found or (found == [] and rare.search(text)), text
            for sample in found:
                assert set(re.findall(r"{{(\w+)}}", legend)) <= set(sample["metric"]), text


SERVING = """
import time, towline
from descriptors import child_differs_from, exhaust, listed, relieve
before, agent = listed(), towline.Agent("a")
"""


def test_a_forked_child_keeps_no_port_pipe_or_scraper():
    need_plugin("http")
    with Process(SERVING) as process:
        port = process.evaluate("agent.listen() and agent.metrics.serve()")
        with socket.create_connection(("127.0.0.1", port)):
            get(port)  # so the connection before it has been accepted
            assert process.evaluate("child_differs_from(before)") == []


@pytest.mark.parametrize("left", [1, 2, 3])
def test_starting_without_descriptors_is_an_error(left):
    need_plugin("http")
    with Process(SERVING) as process:
        with pytest.raises(towline.TowlineError, match="Too many open files"):
            process.execute(f"exhaust(but={left}); agent.metrics.serve()")
        get(process.evaluate("relieve() or agent.metrics.serve()"))


def test_a_scrape_waits_for_a_descriptor():
    need_plugin("http")
    with Process(SERVING) as process:
        port = process.evaluate("agent.metrics.serve()")
        process.execute("exhaust()")
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as scraper:
            scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            process.execute("start = time.process_time(); time.sleep(0.5)")
            assert process.evaluate("time.process_time() - start") < 0.25  # it does not spin
            process.execute("relieve()")
            assert b" 200 " in scraper.recv(100)
