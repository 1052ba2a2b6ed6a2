"""What a multiprocessing worker sends before it returns arrives."""

import pytest
from processes import PATIENCE, run_script

SCRIPT = """
import atexit, concurrent.futures, multiprocessing, sys, threading, time, nixl, towline
kind, method, metadata = sys.argv[1], sys.argv[2], bytes.fromhex(sys.argv[3])
early = towline.Agent("early") if kind == "at_import" and __name__ != "__main__" else None

def send():
    global agent, peer
    if kind == "nixl":
        agent = nixl.nixl_agent("worker")
        agent.add_remote_agent(metadata)
        return [agent.send_notif("near", b"%d" % number) for number in range(50)]
    agent = early or towline.Agent("worker")
    peer = agent.connect(metadata)
    if kind == "thread":
        threading.Thread(target=lambda: (threading.main_thread().join(), notify())).start()
    elif kind == "atexit":
        atexit.register(notify)
    else:
        notify()

def notify():
    for number in range(50):
        peer.notify(b"%d" % number)

if __name__ == "__main__":
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([])
    if kind == "pool":
        with context.Pool(1) as pool:
            pool.apply(send)
    elif kind == "executor":
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            executor.submit(send).result()
    else:
        with towline.Agent("parent"):
            worker = context.Process(target=send)
            worker.start()
            worker.join()
"""


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(
            (kind, method)
            for kind in ("process", "pool", "executor")
            for method in ("fork", "forkserver", "spawn")
        ),
        ("nixl", "fork"),
        ("thread", "fork"),
        ("at_import", "forkserver"),
        ("atexit", "spawn"),
    ],
)
def test_a_workers_last_notifications_arrive(transport, agent, tmp_path, kind, method):
    script, arrived = tmp_path / "program.py", []
    script.write_text(SCRIPT)
    run_script(script, kind, method, agent.metadata().hex())
    while len(arrived) < 50 and (more := agent.notifications(PATIENCE / 10)):
        arrived += more
    assert [each.message for each in arrived] == [b"%d" % number for number in range(50)]
