"""Private names and patches of other libraries, in one file or package for each library.

A library may rename a private name in any release. Code in this package therefore never falls back
to a default when a name is missing, because training would go on with the wrong data or weights.
"""

from types import ModuleType


class UpstreamChanged(RuntimeError):
    """An installed library lacks a private name that Lockstep depends on."""


def changed(library: str, difference: str) -> UpstreamChanged:
    """Return the error for a library that differs from its tested releases in a certain way."""
    return UpstreamChanged(
        f"{difference}, which Lockstep depends on\n"
        f"hint: upgrade lockstep-torch, or install a release of {library} "
        "that docs/development.md lists as tested"
    )


def require(owner: object, *names: str) -> None:
    """Raise unless a module, class or object of another library has all these attributes.

    Call this before assigning to a private attribute or overriding a private method. Python would
    accept either silently, even if the library no longer uses the name.
    """
    for name in names:
        if not hasattr(owner, name):
            place = _full_name(owner)
            raise changed(place.partition(".")[0], f"{place} has no {name}")


def _full_name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"
