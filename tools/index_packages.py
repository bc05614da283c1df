"""Write the index from which core names the package of a missing op, function or command."""

import inspect
import json
from importlib import import_module

from tileops.manifest import family_specs
from tileops.manifest.published import INDEX
from workspace import MEMBERS, Member


def _functions(member: Member) -> list[str]:
    if not member.is_family:
        return []
    module = import_module(member.module)
    return [name for name in module.__all__ if inspect.isfunction(getattr(module, name))]


def index() -> str:
    """Return the ops, functions and commands of each distribution in the workspace, as JSON."""
    found = {}
    for member in MEMBERS.values():
        specs = family_specs(member.module).values() if member.is_family else ()
        ops = [spec.name for spec in specs if spec.status == "implemented"]
        if names := [*ops, *_functions(member), *member.groups.get("tileops.commands", ())]:
            found[member.distribution] = sorted(names)
    return json.dumps(found, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    INDEX.write_text(index())
