"""Rules on a family's benchmark files, which are read and not run."""

from tileops.validator.package import Faults, Package, calls_of, last_name


def benchmark_calls(package: Package) -> Faults:
    if not package.family:
        return  # It has no ops to time.
    for path, tree in package.trees(package.root / "benchmarks", "bench_*.py"):
        if calls_of(tree, "report") and calls_of(tree, "compare"):
            continue  # It times a whole model, and makes its own rows.
        source = "survey" if calls_of(tree, "survey") else "cases"  # A survey has sizes of its own.
        for name in (source, "Runner", "compare"):
            if not calls_of(tree, name):
                yield path, f"a benchmark calls bench.cases and bench.Runner(...).compare; this lacks {name}"


def op_is_benchmarked(package: Package) -> Faults:
    folder = package.root / "benchmarks"
    calls = [call for _, tree in package.trees(folder, "bench_*.py") for call in calls_of(tree, "cases")]
    timed = {last_name(given) for call in calls for given in (*call.args, *(k.value for k in call.keywords))}
    for spec in package.implemented:
        if spec.name not in timed:
            yield folder, f"no bench_*.py calls bench.cases({spec.name})"


RULES = (benchmark_calls, op_is_benchmarked)
