"""Result files, and the tables made from them."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from tileops.bench import read_results, render_table
from tileops.bench.results import Measured, Results, Row, Run, summarise, write_results
from tileops.bench.table import main


def row(case, ours, group="workloads", **peers):
    timed = {name: Measured(time, 0.02, 19.0) for name, time in peers.items()}
    run = f"benchmarks/bench_gemm.py::test[{case}]"
    return Row("GemmFwdOp", case, group, ("gemm_tma",), Measured(ours, 0.01, 9.0), timed, 0.8, run=run)


def measured(*rows, **changes):
    runs = {one.run: Run("passed", "abc", ("GemmFwdOp float16[1,8] float16[8,8]",)) for one in rows}
    return replace(
        Results("gemm", "Some Card", {"torch": "2.11.0"}, "", None, rows, runs, (90, 2, 3)), **changes
    )


ROWS = row("large", 10.0, slow=90.0, quick=80.0), row("small", 10.0, quick=5.0)
TESTS = {f"tests/test_a.py::test[{case}]": Run("passed", "abc", ()) for case in range(5)}
RESULTS = measured(
    *ROWS, gpu_tests={"passed": 5, "failed": 0, "skipped": 0}, runs=measured(*ROWS).runs | TESTS
)
FORMAT_1 = Path(__file__).with_name("results_format_1.json")


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "results" / "some-card.json"
    write_results(path, RESULTS)
    return path


def test_a_file_reads_back(stored):
    assert replace(read_results(stored), kernel_digest="") == RESULTS
    assert [path.name for path in stored.parent.iterdir()] == [stored.name]


def test_the_ratio_is_against_the_fastest_peer(stored):
    first = json.loads(stored.read_text())["rows"][0]
    assert (first["fastest_peer"], first["ratio"]) == ("quick", 8.0)


def test_each_group_has_its_own_mean_and_worst_row():
    summary = summarise([*RESULTS.rows, row("other", 1.0, "random", quick=3.0)])
    assert summary["GemmFwdOp", "workloads"] == (2, pytest.approx(2.0), RESULTS.rows[1])
    assert summary["GemmFwdOp", "random"][:2] == (1, pytest.approx(3.0))


def test_a_partial_run_keeps_the_other_rows_and_runs(stored):
    again = row("small", 4.0, quick=5.0)
    write_results(stored, measured(again))
    assert (read_results(stored).rows, read_results(stored).runs) == ((ROWS[0], again), RESULTS.runs)


def test_a_benchmark_that_fails_loses_its_row(stored):
    write_results(stored, measured(runs={ROWS[0].run: Run("failed", "abc", ())}))
    assert read_results(stored).rows == ROWS[1:]


def test_rows_of_another_torch_do_not_mix(stored):
    write_results(stored, measured(ROWS[0], versions={"torch": "2.12.0"}))
    assert read_results(stored).rows == ROWS[:1]
    assert read_results(stored).runs.keys() == {ROWS[0].run, *TESTS}


def test_format_1_opens_whole_and_keeps_its_rows_when_it_is_written_to(tmp_path):
    old, data = read_results(FORMAT_1), json.loads(FORMAT_1.read_text())
    assert [json.loads(json.dumps(one.to_json())) for one in old.rows] == data["rows"]
    for name in "family", "card", "versions", "kernel_digest", "gpu_tests":
        assert getattr(old, name) == data[name]
    path = tmp_path / "card.json"
    path.write_bytes(FORMAT_1.read_bytes())
    write_results(path, replace(old, rows=(), runs=TESTS, facts=(90, 2, 3)))
    assert (read_results(path).rows, read_results(path).runs) == (old.rows, TESTS)


def damaged(value):
    """Each way to put something of another type in place of one part of a JSON value."""
    yield from (other for other in (None, "x", 1.5, math.nan, [None], {"x": None}) if other != value)
    parts = (
        value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    )
    for key, part in parts:
        for other in damaged(part):
            changed = value.copy()
            changed[key] = other
            yield changed


@pytest.mark.parametrize("version", [1, 2])
def test_any_value_of_the_wrong_type_is_harmless_or_named(stored, version, capsys):
    sound = json.loads((FORMAT_1 if version == 1 else stored).read_text())
    sound["rows"] = sound["rows"][:1]
    for data in damaged(sound):
        stored.write_text(json.dumps(data))
        assert main([str(stored)]) == 0 or "some-card.json" in capsys.readouterr().err
    stored.write_text(json.dumps(sound | {"versions": None}))
    assert main([str(stored)]) == 2
    assert "versions must be a dict, got null" in capsys.readouterr().err


def test_host_rows_have_a_table_of_their_own(stored, capsys):
    write_results(stored, measured(row("mm", 0.0, "host time", torch=0.0)))
    assert "mm" not in render_table(read_results(stored)).replace("gemm", "").replace("Gemm", "")
    assert main([str(stored), "--host"]) == 0
    assert capsys.readouterr().out.splitlines()[2].replace(" ", "") == "|mm|torch|9.0|19.0|0.47x|"
    assert main([str(stored), "--overview", str(FORMAT_1)]) == 0
    lines = capsys.readouterr().out.replace(" ", "").splitlines()
    assert lines[2:4] == ["|gemm|quick(2)|2|2.00x|0.50x|", "|transform|cublas(2)|2|2.26x|2.26x|"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda text: text.replace('"format": 2', '"format": 3'),
            "has format 3, and this .* reads formats 1 and 2",
        ),
        (lambda text: text[:100], "is not a tileops result file"),
        (lambda text: "[]", "is not a tileops result file"),
        (lambda text: text.replace('"card"', '"cart"'), "it has no 'card'"),
        (lambda text: text.replace('"device_us": 10.0', '"device_us": 0'), "times above zero"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(stored, damage, message):
    text = damage(stored.read_text())
    stored.write_text(text)
    with pytest.raises(ValueError, match=f"some-card.json .*{message}|some-card.json {message}"):
        read_results(stored)
    with pytest.raises(ValueError, match=r"some-card\.json"):
        write_results(stored, RESULTS)
    assert stored.read_text() == text


def test_the_table_has_a_line_a_case_and_names_the_gpu():
    lines = render_table(RESULTS).splitlines()
    cells = [cell.strip() for cell in lines[2].strip("|").split("|")]
    assert cells == ["GemmFwdOp", "large", "gemm_tma", "quick", "10.0", "80.0", "8.00x", "80%", "9.0", "19.0"]
    assert lines[-1] == "Some Card; torch 2.11.0. GPU tests: 5 passed, 0 failed, 0 skipped."


def test_the_command_prints_a_summary_or_says_what_is_wrong(stored, capsys):
    assert main([str(stored), "--summary"]) == 0
    assert "2.00x |   0.50x |" in capsys.readouterr().out
    assert main([str(stored), "--op", "Nope"]) == 2
    assert "no rows of Nope (ops: GemmFwdOp)" in capsys.readouterr().err
    assert main([str(stored.with_name("absent.json"))]) == 2


def test_a_doc_is_refreshed_between_its_markers(stored, tmp_path):
    doc = tmp_path / "README.md"
    page = (
        "Before\n<!-- tileops table results/some-card.json -->\n{}\n<!-- end of table -->\n"
        "```\n<!-- tileops table only/an/example.json -->\n```\n"
        "<!-- tileops table results/some-card.json --summary -->\n{}\n<!-- end of table -->\nAfter\n"
    )
    doc.write_text(page.format("stale", ""))
    assert main([str(doc), "--check"]) == 1
    assert main([str(doc), "--refresh"]) == 0
    assert doc.read_text() == page.format(render_table(RESULTS), render_table(RESULTS, summary=True))
    assert main([str(doc), "--check"]) == 0


@pytest.mark.parametrize("text", ["No markers\n", "<!-- tileops table results/some-card.json -->\nProse\n"])
def test_a_doc_with_a_marker_missing_is_left_alone(stored, tmp_path, text):
    doc = tmp_path / "README.md"
    doc.write_text(text)
    assert main([str(doc), "--refresh"]) == 2
    assert doc.read_text() == text


def test_a_models_table_has_each_peer_and_the_remark(stored, capsys):
    step = replace(row("decode", 6000.0, compiled=12000.0, eager=48000.0), remark="Less memory")
    stored.unlink()
    write_results(stored, measured(step))
    assert main([str(stored), "--model"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:4]
    assert [[cell.strip() for cell in line.strip("|").split("|")] for line in lines] == [
        ["decode", "compiled", "Less memory", "6.00", "12.00", "2.00x", "80%"],
        ["decode", "eager", "", "6.00", "48.00", "8.00x", "80%"],
    ]


def test_a_headline_has_the_named_cases_against_their_fastest_peers(stored, capsys):
    stored.unlink()
    write_results(stored, measured(row("decode", 6000.0, compiled=3000.0, eager=48000.0), row("b", 1, a=1)))
    assert main([str(stored), "--headline", "decode"]) == 0
    assert capsys.readouterr().out.replace(" ", "").splitlines()[2:4] == [
        "|decode|compiled|6.00|3.00|0.50x|",
        "",
    ]
    assert main([str(stored), "--headline", "prefill"]) == 2
    assert "no case 'prefill'" in capsys.readouterr().err


def test_an_overview_counts_the_rarer_peers_together(stored, capsys):
    stored.unlink()
    write_results(stored, measured(*(row(str(at), 1, **{peer: 2}) for at, peer in enumerate("aaabbccde"))))
    assert main([str(stored), "--overview"]) == 0
    assert "| a (3), b (2), c (2), others (2) |" in capsys.readouterr().out
