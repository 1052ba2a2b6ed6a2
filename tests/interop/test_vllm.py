"""vLLM's CPU build, with prefill and decode on separate servers."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checks import assert_runs_on_towline, eventually
from vllm_server import Server, kv_transfer_option

pytestmark = pytest.mark.timeout(900)

TOKENS = 16
FAILURES = "nixl_num_failed_transfers_total", "nixl_num_failed_notifications_total"
# Within one block and across several. What comes next depends on the first words.
PROMPTS = [
    f"The {animal} is called {name}. "
    + "".join(f"On day {day} it walked along the river. " for day in range(days))
    + f"The name of the {animal} is"
    for animal, name, days in [("horse", "Juniper", 1), ("mule", "Otto", 20), ("ox", "Maple", 50)]
]


@pytest.fixture
def start(tmp_path):
    servers = []

    def start_pair(connector="NixlConnector", **environment):
        for name, role in ("prefill", "kv_producer"), ("decode", "kv_consumer"):
            option = kv_transfer_option(connector, role)
            servers.append(Server(tmp_path / f"{name}.log", option, **environment))
        for server in servers:
            server.wait_until_ready()
            assert_runs_on_towline(*server.pids())
        return servers

    yield start_pair
    for server in servers:
        server.kill()


def hand_over(prefill, prompt):
    """What a proxy adds to decode's request. Pushes are matched by the shared id."""
    name = str(uuid.uuid4())
    reply = prefill.complete(
        prompt, 1, request_id=name, kv_transfer_params={"do_remote_decode": True}
    )
    return {"request_id": name, "kv_transfer_params": reply["kv_transfer_params"]}


def text(server, prompt, handed=None):
    return server.complete(prompt, TOKENS, **(handed or {}))["choices"][0]["text"]


def assert_same_text_as_one_server(prefill, decode, initiator, prompts):
    """Recomputing would hide a broken transfer, so the counters must agree too."""
    together = [text(decode, prompt, hand_over(prefill, prompt)) for prompt in prompts]
    # Only now, or decode's free blocks would hold the right values already.
    assert together == [text(decode, prompt) for prompt in prompts]
    eventually(lambda: initiator.metric("nixl_bytes_transferred_count") == len(prompts))
    moved = initiator.metric("nixl_bytes_transferred_sum")
    print(f"{moved:.0f} bytes in {len(prompts)} transfers gave {together}")
    assert moved > 0
    assert [server.metric(name) for server in (prefill, decode) for name in FAILURES] == [0] * 4
    # Prefill frees its blocks on a notification, or else when their lease expires.
    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0)
    assert prefill.metric("nixl_num_kv_expired_reqs_total") == 0


def assert_recovered(decode, prompt, answer):
    eventually(lambda: decode.metric("nixl_num_failed_transfers_total") == 1)
    assert answer == text(decode, prompt)
    assert "nixlRemoteDisconnectError" in decode.log.read_text()


def test_decode_pulls_and_outlives_prefill_killed_before_a_pull(start):
    prefill, decode = start()
    assert_same_text_as_one_server(prefill, decode, decode, PROMPTS)

    handed = hand_over(prefill, PROMPTS[1])
    prefill.kill()
    assert_recovered(decode, PROMPTS[1], text(decode, PROMPTS[1], handed))


def test_decode_pulls_over_tcp_and_outlives_prefill_killed_during_a_pull(start):
    prefill, decode = start(TOWLINE_TRANSPORTS="tcp")
    assert_same_text_as_one_server(prefill, decode, decode, PROMPTS)

    handed = hand_over(prefill, PROMPTS[1])
    prefill.freeze()  # holds the pull open
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(text, decode, PROMPTS[1], handed)
        eventually(lambda: decode.metric("num_requests_waiting") == 1)
        assert text(decode, PROMPTS[0]), "a stuck pull holds up no other request"
        assert not answer.done()
        prefill.kill()
        assert_recovered(decode, PROMPTS[1], answer.result())


def test_prefill_pushes(start):
    prefill, decode = start("NixlPushConnector")
    assert_same_text_as_one_server(prefill, decode, prefill, PROMPTS)


def test_prefill_writes_through_mooncake(start):
    site = str(Path(__file__).with_name("vllm_cpu_site"))
    prefill, decode = start("MooncakeConnector", PYTHONPATH=site)

    def together(prompt):
        """Does as vLLM's proxy for Mooncake, which names the transfer to both servers."""
        shared = {"transfer_id": str(uuid.uuid4())}
        prefill.complete(prompt, 1, kv_transfer_params=shared | {"do_remote_decode": True})
        shared |= {
            "do_remote_prefill": True,
            "remote_engine_id": "kv_producer",
            "remote_bootstrap_addr": prefill.bootstrap_url,
        }
        return text(decode, prompt, {"kv_transfer_params": shared})

    answers = list(map(together, PROMPTS))
    assert answers == [text(decode, prompt) for prompt in PROMPTS]
    # Recomputing would hide a broken transfer, so decode must have taken the prompts from prefill.
    taken = decode.metric("prompt_tokens_by_source_total", "external_kv_transfer")
    assert taken >= prefill.metric("prompt_tokens_total") - len(PROMPTS) > 0
    moved = prefill.towline_metric("transfer_bytes_total")
    print(f"{moved:.0f} bytes for {taken:.0f} tokens gave {answers}")
    assert moved > 0
    assert prefill.towline_metric("transfer_errors_total") == 0
    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0)
