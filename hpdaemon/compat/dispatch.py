"""torch's dispatcher: watch the operators that run, or replace one.

Without `watching` or `generator_id`, a model-level stress round replays nothing, and only compares
parameters. Without `override`, faults in products and messages cannot be injected.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from . import Unavailable, private

_libraries: list[Any] = []  # an override lasts as long as its library


def watching(watch: Callable[[str, list[Any]], None]) -> AbstractContextManager[object]:
    """A reusable context, in which `watch` gets each operator's name and arguments before it runs."""
    with private("utils._python_dispatch.TorchDispatchMode"):
        mode = _subclass(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode)()
    mode.watch = watch
    return mode  # type: ignore[no-any-return]


@functools.cache
def _subclass(base: Any) -> Any:
    class Watching(base):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            with private("OpOverload.name"):
                name = func.name()
            self.watch(name, [*args, *kwargs.values()])
            return func(*args, **kwargs)

    return Watching


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that runs its operators itself, as DTensor does."""
    plain = getattr(sys.modules["torch"].Tensor, "__torch_dispatch__", None)
    return getattr(type(tensor), "__torch_dispatch__", None) is not plain


def generator_id(generator: Any) -> int:
    """The dispatcher may hand over another Python object for the same generator."""
    with private("Generator._cdata"):
        return int(generator._cdata)


def override(names: Sequence[str], wrapper: Callable[..., Any]) -> None:
    """Permanently make operators such as `aten::mm` call `wrapper(run, ...)`, where `run` is the original.

    If one of them cannot be overridden, none calls it.
    """
    torch = sys.modules["torch"]
    complete = False

    def register(name: str) -> None:
        namespace, short = name.split("::")
        redispatch = getattr(getattr(torch.ops, namespace), short).default.redispatch
        # Every call passes this key on its way to the device's kernel, and few operators use it.
        key = torch.DispatchKey.BackendSelect
        without = torch.DispatchKeySet.remove  # looked up now, so that it cannot fail in the script's step

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(redispatch, without(keys, key))
            return wrapper(run, *args, **kwargs) if complete else run(*args, **kwargs)

        _libraries.append(torch.library.Library(namespace, "IMPL"))
        _libraries[-1].impl(short, kernel, key.name, with_keyset=True)

    for name in names:
        part = f"a way to override {name}"
        try:
            with private(part):
                register(name)
        except RuntimeError as error:  # it has a kernel for this key already
            raise Unavailable(part) from error
    complete = True
