"""A result file in which every GPU test and benchmark of a package has passed, for tests that have no GPU."""

from dataclasses import astuple

from tileops.bench.results import Results, Run, write_results
from tileops.core import stated_facts
from tileops.records import command
from tileops.records.fingerprint import fingerprint
from tileops.testing.project import project_of, record_id


def write_passes(folder, path, calls_of):
    project, facts, runs = project_of(folder / "tests"), stated_facts(90), {}
    for item in command._collect(project, "nightly"):
        calls = tuple(calls_of(item.name))
        runs[record_id(item, project)] = Run("passed", fingerprint(item, project, calls, facts), calls)
    write_results(path, Results(project.family, "GPU", {}, "", None, (), runs, astuple(facts)))
