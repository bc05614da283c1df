"""The ``tileops`` command.

Another distribution adds a subcommand by naming a ``main(argv) -> int`` in the entry-point group
``tileops.commands``.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points, version

__all__ = ["main"]

_GROUP = "tileops.commands"
_OWN = {
    "run": ("tileops.cli.run:main", "check and time an op on its workload rows"),
    "list": ("tileops.cli.listing:main", "list the installed ops"),
    "explain": ("tileops.cli.explain:main", "say which kernel serves a call, and why no other does"),
    "precompile": ("tileops.cli.precompile:main", "compile what ops or a model can need, without a GPU"),
    "tune": ("tileops.cli.tune:main", "time the configs of some calls' kernels, and store the winners"),
    "cache": ("tileops.cli.cache:main", "show or clear the compiled kernels and the tuning"),
    "setup-compiler": ("tileops.cli.setup_compiler:main", "get our TileLang, beside that of vLLM or SGLang"),
    "doctor": ("tileops.cli.doctor:main", "check this machine, and say how to mend what is wrong"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 0, 1 for a failure, or 2 for bad arguments."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = {entry.name: entry for entry in entry_points(group=_GROUP)}
    commands |= {own: EntryPoint(own, value, _GROUP) for own, (value, _) in _OWN.items()}
    if name in ("-h", "--help"):
        print(_help(commands))
        return 0
    if name == "--version":
        print(f"tileops-core {version('tileops-core')}")
        return 0
    try:
        # First, as it tells of another project of this name, whose files could be in place of any other.
        import_module("tileops.core")
        if name not in commands:
            from tileops.manifest.published import remedy

            advice = remedy(name) or f"choose from {', '.join(sorted(commands))}"
            print(f"tileops: no command {name!r}; {advice}", file=sys.stderr)
            return 2
        status: int = commands[name].load()(rest)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Else Python complains at exit.
        return 141
    except (ImportError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        if os.environ.get("TILEOPS_TRACEBACK"):
            raise
        print(f"tileops {name}: {str(error) or type(error).__name__}", file=sys.stderr)
        return 2 if isinstance(error, LookupError | TypeError | ValueError) else 1


def _help(commands: dict[str, EntryPoint]) -> str:
    lines = [f"  {name:<14} {summary}" for name, (_, summary) in _OWN.items()]
    for name, entry in sorted(commands.items()):
        if name not in _OWN:
            lines.append(f"  {name:<14} (from {entry.dist.name if entry.dist else entry.module})")
    return "\n".join(
        [
            "usage: tileops COMMAND ...",
            "",
            *lines,
            "",
            "`tileops COMMAND --help` gives a command's arguments.",
        ]
    )
