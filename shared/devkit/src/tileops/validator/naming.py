"""Rules on what a kernel interface is called, and where it is defined."""

import re

from tileops.validator.inspection import place_of
from tileops.validator.package import Faults, Package


def _interfaces(package: Package) -> list[type]:
    return list(dict.fromkeys(interface for op in package.ops for interface in op.interfaces.values()))


def interface_name(package: Package) -> Faults:
    for interface in _interfaces(package):
        if not re.fullmatch(r"[A-Z](?:(?!Fwd|Bwd)[A-Za-z0-9])*(Fwd|Bwd)Interface", interface.__name__):
            form = "{Name}{Fwd|Bwd}Interface, with any variant words before the direction"
            yield place_of(interface), f"{interface.__name__} must have the form {form}"


def interface_home(package: Package) -> Faults:
    files = [path for path in (package.folder / "kernels").rglob("*.py") if path.name != "__init__.py"]
    for interface in _interfaces(package):
        request = getattr(interface, "request", interface)
        if len(files) > 1 and not interface.__module__.endswith(".kernels.call_spec"):
            yield place_of(interface), f"{interface.__name__} belongs in kernels/call_spec.py"
        elif request.__module__ != interface.__module__:
            yield place_of(interface), f"{interface.__name__} belongs in the file of {request.__name__}"


RULES = (interface_name, interface_home)
