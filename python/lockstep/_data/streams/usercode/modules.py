"""Tells the user's code, which is inspected, from the code of libraries, which is not."""

import functools
import importlib.util
import re
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

# Objects from these modules change as they are used, but the results that they return do not.
_CACHING = re.compile(
    r"(tokenizers|tiktoken|sentencepiece|mistral_common|jinja2|logging|tqdm|threading|datasets"
    r"|torch\.nn|transformers\.(models|tokenization|processing|image|feature|pipelines))"
)
# Classes from these modules keep no state of their own.
_STATELESS = re.compile(
    r"(builtins|abc|typing|types|argparse|collections\.abc|enum|torch\.utils\.data\.dataset"
    r"|transformers|accelerate|trl|lightning|pytorch_lightning)\b"
)


class UserModules:
    """The modules that are the user's: any that is not installed, and the functions' own packages.

    Args:
        functions: The functions that the user gave the stream.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        self._packages = set(map(_package_of, functions)) - {"datasets"}

    def defines(self, definition: Any) -> bool:
        """Report whether a function, a class or a module is the user's."""
        module = _module_of(definition)
        if _CACHING.match(module) and _is_installed(module):
            return False
        return module.partition(".")[0] in self._packages or not _is_installed(module)

    def includes(self, module: str) -> bool:
        """Report whether the module with a name is the user's, without importing the module."""
        package = module.partition(".")[0]
        if _CACHING.match(module) or _STATELESS.match(module):
            return False
        return package in self._packages or not _is_installed(package)

    def only_caches(self, value: Any) -> bool:
        """Report whether an object is a library's whose changes never affect a result."""
        return bool(_CACHING.match(_module_of(type(value)))) and not self.defines(type(value))

    def library_may_keep_state(self, value: Any) -> bool:
        """Report whether an object has methods from a library that may keep state in the object."""
        modules = (_module_of(each) for each in type(value).__mro__ if not self.defines(each))
        return not all(_STATELESS.match(module) or _CACHING.match(module) for module in modules)


def _module_of(definition: Any) -> str:
    if isinstance(definition, types.ModuleType):
        return definition.__name__
    return str(getattr(definition, "__module__", None) or type(definition).__module__)


def _package_of(function: Any) -> str:
    """Return the package of a stream's function, which is the user's even if it is installed."""
    while isinstance(function, functools.partial):
        function = function.func
    package = _module_of(function).partition(".")[0]
    return "" if package in sys.stdlib_module_names else package


@functools.cache
def _is_installed(module: str) -> bool:
    """Report whether a module belongs to the standard library or to an installed package."""
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None)
    if loaded is None and package.isidentifier():
        spec = importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    file = str(next(filter(None, [getattr(loaded, "__file__", None), *places]), ""))
    libraries = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
    return package in sys.stdlib_module_names or file.startswith(libraries) or "-packages" in file
