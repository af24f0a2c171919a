"""Private names and patches of other libraries, in one file or package for each library.

A library may rename a private name in any release. Code in this package therefore never falls back
to a default when a name is missing, because training would go on with the wrong data or weights.
"""

from types import ModuleType


class UpstreamChanged(RuntimeError):
    """An installed library lacks a private name that Lockstep depends on."""


def require(owner: object, *names: str) -> None:
    """Raise unless a module, class or object of another library has all these attributes.

    Call this before assigning to a private attribute or overriding a private method. Python would
    accept either silently, even if the library no longer uses the name.
    """
    for name in names:
        if not hasattr(owner, name):
            place = _full_name(owner)
            raise UpstreamChanged(
                f"{place} has no {name}, which Lockstep depends on\n"
                f"hint: upgrade lockstep-torch, or install a release of {place.partition('.')[0]} "
                "that docs/development.md lists as tested"
            )


def _full_name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"
