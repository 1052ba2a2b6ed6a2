import logging

from processes import PATIENCE, run_script

import towline

LOSE_A_NOTIFICATION = """
import contextlib, logging, os, sys, towline
def lose(name):
    with towline.Agent("gone") as gone:
        metadata = gone.metadata()
    agent = towline.Agent(name)
    agent.connect(metadata).notify(b"lost")
    return agent
os.dup2(1, 2)
logging.basicConfig(format="%(name)s %(levelname)s of %(agent)s")
towline.use_logging()
"""


def test_the_log_goes_to_logging_and_back(caplog, capfd, remote):
    def lose_a_notification():
        with towline.Agent("near") as agent:
            agent.connect(metadata).notify(b"lost")

    metadata = remote.evaluate("agent.metadata()")
    remote.kill()
    towline.use_logging()
    try:
        lose_a_notification()
    finally:
        towline.use_logging(False)
    record = caplog.records[0]
    assert (record.name, record.levelno, record.agent) == ("towline", logging.WARNING, "near")
    assert "'far'" in record.getMessage()
    assert not capfd.readouterr().err
    lose_a_notification()
    assert "towline warning: near: " in capfd.readouterr().err


def test_a_forked_child_logs_too():
    script = """
lose("parent").close()
if not (child := os.fork()):
    lose("child").close()
    sys.exit()
os.waitpid(child, 0)
"""
    lines = run_script(
        "import warnings; warnings.simplefilter('ignore')" + LOSE_A_NOTIFICATION + script
    )
    assert set(lines.splitlines()) == {"towline WARNING of parent", "towline WARNING of child"}


def test_lines_at_exit_are_not_lost():
    assert "last" in run_script(LOSE_A_NOTIFICATION + "kept = lose('last')")


def test_a_handler_may_call_the_agent_and_may_raise():
    script = """
import threading
def inspect(record):
    agent.stats()
    called.set()
    raise ValueError("from the filter")
called, agent = threading.Event(), towline.Agent("other")
logging.getLogger("towline").addFilter(inspect)
lose("near").close()
assert called.wait(%d)
"""
    assert "ValueError: from the filter" in run_script(LOSE_A_NOTIFICATION + script % PATIENCE)


def test_importing_the_package_imports_neither_logging_nor_asyncio():
    script = "import sys, towline; print({'logging', 'asyncio'} & set(sys.modules))"
    assert run_script(script) == "set()\n"


def test_a_handler_that_is_stuck_does_not_hold_the_exit():
    script = """
import threading
is_stuck = threading.Event()
logging.getLogger("towline").addFilter(lambda record: is_stuck.set() or threading.Event().wait())
agent = lose("near")
is_stuck.wait()
print("leaving")
"""
    assert run_script(LOSE_A_NOTIFICATION + script).split() == ["leaving"]
