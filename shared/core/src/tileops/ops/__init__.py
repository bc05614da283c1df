"""Every op of the installed families. A family is imported when one of its ops is first asked for."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    from tileops.core.catalog import op_class
    from tileops.manifest.missing import no_such_name

    try:
        return globals().setdefault(name, op_class(name))
    except LookupError as error:
        raise no_such_name(__name__, name, str(error)) from None


def __dir__() -> list[str]:
    from tileops.manifest import families, family_specs

    specs = (spec for module in families().values() for spec in family_specs(module).values())
    return sorted(spec.name for spec in specs if spec.status == "implemented")
