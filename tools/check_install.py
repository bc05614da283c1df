"""Install the packages as a user would, in an environment outside the checkout, and try them there."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from environment import Environment
from workspace import MEMBERS, PACKAGES, ROOT, UV, git, with_siblings

_CALLS = ("RMSNormFwdOp", "L=1..300", "normalized_shape=(512,)")
_OLDEST_TILELANG = ("tilelang==0.1.12", "apache-tvm-ffi==0.1.11")


def wheels(environment: Environment, name: str) -> list[str]:
    return [str(next(environment.folder.glob(f"wheels/tileops_{one}-*.whl"))) for one in with_siblings(name)]


def repository(folder: Path) -> Path:
    """Return a git repository of the sources as they are now, committed or not."""
    for path in "shared", "packages":
        shutil.copytree(ROOT / path, folder / path, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    settings = ("-c", "user.name=tileops", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in ("init", "-q"), ("add", "."), ("commit", "-qm", "Sources"):
        git(*settings, *command, cwd=folder)
    return folder


def each_family(environment: Environment, names: list[str]) -> Iterator[str]:
    for name in names:
        environment.install(*wheels(environment, name))
        environment.use(name)
        yield f"{name} works with {', '.join(with_siblings(name))} alone"


def each_route(environment: Environment, name: str) -> Iterator[str]:
    url = repository(environment.folder / "repository").as_uri()
    members = [MEMBERS[one] for one in with_siblings(name)]
    urls = [f"{member.distribution} @ git+{url}#subdirectory={member.folder}" for member in members]
    others = MEMBERS["core"].requirements
    for installer, source in ("uv", "git"), ("pip", "wheels"), ("pip", "git"):
        requirements = urls if source == "git" else wheels(environment, name)
        environment.install(*others)  # pip would take minutes over torch.
        if installer == "uv":
            environment.install(*requirements)
        else:
            environment.run(
                environment.python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *requirements
            )
        environment.use(name)
        yield f"{name} works from {source} with {installer}"


def serving(environment: Environment) -> Iterator[str]:
    """Without a GPU, the host gets as far as finding and checking each kernel of its calls."""
    core, norm = wheels(environment, "norm")
    environment.install(f"{core}[nvcc]", norm)
    environment.run(environment.python.with_name("tileops"), "precompile", *_CALLS, "--cache-dir", "kernels")
    environment.install(core, norm)
    host = {"TILEOPS_CACHE_DIR": "kernels", "TILEOPS_NO_COMPILE": "1", "CUDA_HOME": "/nonexistent"}
    script = (
        "import sys, torch; from tileops.norm import RMSNormFwdOp;"
        "assert RMSNormFwdOp((512,)).build(torch.empty(77, 512, dtype=torch.float16));"
        "assert 'tilelang' not in sys.modules"
    )
    environment.run(environment.python, "-c", script, **host)
    yield "a precompiled folder serves an environment without nvcc"


def beside_another_tilelang(environment: Environment) -> Iterator[str]:
    """As in an environment of vLLM or SGLang. It follows `serving`, whose folder it takes."""
    core, norm = wheels(environment, "norm")
    environment.install(f"{core}[nvcc]", norm)
    where = ("--directory", environment.folder, "--python", environment.python)
    environment.run(UV, "pip", "install", "-q", *where, *_OLDEST_TILELANG)
    environment.run(UV, "pip", "check", "-q", *where)
    command = environment.python.with_name("tileops")
    environment.run(command, "precompile", *_CALLS, "--cache-dir", "kernels", "--check")
    yield "the same folder serves beside another TileLang"
    environment.run(command, "setup-compiler")
    script = (
        "import tilelang, torch; from tileops.core import compile_count;"
        "from tileops.norm import RMSNormFwdOp;"
        "RMSNormFwdOp((768,)).build(torch.empty(77, 768, dtype=torch.float16));"
        "assert compile_count() == 1"
    )
    environment.run(environment.python, "-c", script)
    yield "a separate process compiles beside another TileLang"


def backend(environment: Environment) -> Iterator[str]:
    example = ROOT / "examples/backend"
    core, transform = wheels(environment, "transform")
    environment.install(f"{core}[nvcc]", transform, wheels(environment, "devkit")[1], example)
    environment.run(environment.python, "-m", "pytest", "-q", "-pno:cacheprovider", example / "tests")
    yield "the example backend joins by entry point"


def main() -> None:
    families = list(PACKAGES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="only these, and only from wheels with uv")
    names = parser.parse_args().families
    if unknown := sorted(set(names) - set(families)):
        parser.error(f"no family is named {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="tileops-install-") as folder:
        environment = Environment(Path(folder))
        environment.run(UV, "build", "-q", "--all-packages", "--wheel", "-o", environment.folder / "wheels")
        checks = [each_family(environment, names or families)]
        if not names:
            checks += [each_route(environment, "norm"), serving(environment)]
            checks += [beside_another_tilelang(environment), backend(environment)]
        for check in checks:
            for passed in check:
                print(f"ok: {passed}", flush=True)


if __name__ == "__main__":
    main()
