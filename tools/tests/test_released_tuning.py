"""Tuning that release 0.1.0 stored is still found: one record for each kernel, of its last candidate."""

import json
from pathlib import Path

import pytest

from tileops.core import dispatch, tuned
from tileops.records import calls

RECORDS = [json.loads(line) for line in Path(__file__).with_name("released_tuning.jsonl").open()]


@pytest.mark.parametrize("stored", RECORDS, ids=lambda stored: stored["file"].split("/")[2])
def test_a_released_record_picks_its_config(stored, tmp_path, monkeypatch, request):
    path = tmp_path / stored["file"]
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(stored["record"]))
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "_gpu_name", lambda device: "NVIDIA H100 80GB HBM3")
    tuned._winners.cache_clear()
    request.addfinalizer(tuned._winners.cache_clear)
    op, inputs, [key] = calls.parse(stored["call"])
    with dispatch.prefer(key):
        choice = next(choice for choice in dispatch.explain(op, *inputs) if choice.key == key)
    last = choice.kernel_type.candidates(choice.call)[-1]
    assert tuned.config_for(choice.kernel_type, choice.call) == last
    assert choice.kernel is dispatch.shared_kernel(choice.kernel_type, choice.call, last)
