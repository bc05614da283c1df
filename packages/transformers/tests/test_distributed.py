"""The scripts `on_ranks.py` and `training_on_ranks.py` under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["on_ranks.py", "training_on_ranks.py"])
def test_dtensors_tensor_parallelism_and_fsdp(name, device, ranks, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name(name)
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", script, device, tmp_path],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("all passed") == ranks
