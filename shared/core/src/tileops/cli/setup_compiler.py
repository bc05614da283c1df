"""``tileops setup-compiler``."""

import argparse
from importlib.metadata import version

from tileops.core import compiler_process
from tileops.tiles._importing import TILELANG


def main(argv: list[str]) -> int:
    """Where another package has pinned another TileLang, download the one that compiles our kernels."""
    argparse.ArgumentParser(prog="tileops setup-compiler", description=main.__doc__).parse_args(argv)
    if not compiler_process.is_needed():
        print(f"This environment has TileLang {TILELANG}, so there is nothing to set up.")
        return 0
    print(f"Installing TileLang {TILELANG} into {compiler_process.folder()}", flush=True)
    compiler_process.install()
    print(f"Kernels now compile with that, and the environment keeps its TileLang {version('tilelang')}.")
    return 0
