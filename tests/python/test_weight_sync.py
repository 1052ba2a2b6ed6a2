import re
from pathlib import Path

import pytest
from processes import run_script

pytestmark = pytest.mark.torch


@pytest.mark.timeout(900)
def test_servers_give_the_logits_of_the_gathered_model_after_each_step():
    pytest.importorskip("torch", reason="torch is not installed; run `make test LABEL=torch`")
    output = run_script(Path(__file__).parents[2] / "examples/weight_sync.py", timeout=900)
    pulls = re.findall(r"Server (\d) pulled version (\d) .* gives the gathered model's", output)
    assert pulls == [(server, version) for version in "234" for server in "01"]
    # Equal logits would prove nothing about later pulls if training changed no weight.
    first, second, third = map(float, re.findall(r"a loss of ([\d.]+)", output))
    assert first > second > third
