"""All that a forward pass may change besides its result, so that a replay can leave no trace.

That is the random generators, and each container that can be reached from the model: its modules' attributes
(its *own* state), and the globals and closures that its forward methods and hooks name (*outside* state).
"""

import contextlib
import dis
import functools
import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .host_copies import IMMUTABLE
from .verdict import CannotJudge

#: How many ordinary objects and functions deep the search goes from a module.
MAX_DEPTH = 3
MAX_VALUES = 2_000_000
_ABSENT = object()


class Generator(NamedTuple):
    source: Any
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class SavedContainer(NamedTuple):
    """A container, and what it held."""

    container: Any
    held: dict[Any, Any] | list[Any]
    own: bool
    #: A module's globals, of which only the names in `held` count.
    partial: bool = False

    def read(self) -> dict[Any, Any] | list[Any]:
        if self.partial:
            return {name: self.container.get(name, _ABSENT) for name in self.held}
        return _contents(self.container)

    def holds(self, contents: Any) -> bool:
        now = self.read()
        if isinstance(now, dict):
            return list(now) == list(contents) and all(now[key] is contents[key] for key in now)
        return len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True))

    def write(self, contents: Any) -> None:
        if self.holds(contents):
            return
        if isinstance(self.container, types.CellType):
            self.container.cell_contents = contents[0]
        elif isinstance(self.container, dict):
            if not self.partial and list(self.container) != list(contents):
                self.container.clear()
            for key, value in contents.items():
                if value is _ABSENT:
                    self.container.pop(key, None)
                else:
                    self.container[key] = value
        else:
            self.container.clear()
            (self.container.update if isinstance(self.container, set) else self.container.extend)(contents)


class ModelState:
    """The containers and generators that the model can reach now. Tensors are referred to, not copied."""

    def __init__(self, model: Module, device: torch.device) -> None:
        self.containers: list[SavedContainer] = []
        self.generators = _global_generators(device)
        self._seen: set[int] = set()
        self._values = 0
        # Own state first, so that what can be reached both ways counts as own.
        self._functions: deque[tuple[Any, int]] = deque()
        self._visit(model, 0, own=True)
        while self._functions:
            self._visit_function(*self._functions.popleft())
        self.generator_states = [generator.get() for generator in self.generators]

    def tensors(self) -> Iterator[Tensor]:
        """Those of its own state, less the parameters."""
        found: list[Tensor] = []
        for saved in self.containers:
            if saved.own:
                swap_tensors(saved.held, found.append)
        return (tensor for tensor in found if not isinstance(tensor, Parameter))

    def outside_has_changed(self) -> bool:
        return not all(saved.own or saved.holds(saved.held) for saved in self.containers)

    def _visit(self, item: Any, depth: int, *, own: bool) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise CannotJudge(f"its Python state has more than {MAX_VALUES} values")
        if isinstance(item, (*IMMUTABLE, Tensor, types.ModuleType)) or id(item) in self._seen:
            return
        self._seen.add(id(item))
        if isinstance(item, dict | list | set | deque):
            self._add(SavedContainer(item, _contents(item), own), depth)
        elif isinstance(item, tuple):
            for value in item:
                self._visit(value, depth, own=own)
        elif (generator := _as_generator(item)) is not None:
            self.generators.append(generator)
        elif isinstance(item, Module):
            self._visit(vars(item), 0, own=own)
            self._visit(type(item), 0, own=False)
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            if depth <= 1:
                raise CannotJudge(f"it holds an iterator ({type(item).__name__}), which cannot be rewound")
        elif depth >= MAX_DEPTH:
            return
        elif isinstance(item, types.FunctionType | types.MethodType | functools.partial | type):
            self._functions.append((item, depth + 1))
        elif isinstance(item, types.SimpleNamespace) or (_is_users(type(item)) and hasattr(item, "__dict__")):
            self._visit(vars(item), depth + 1, own=own)

    def _visit_function(self, function: Any, depth: int) -> None:
        reached: list[Any] = []
        if isinstance(function, type):
            # What every call runs, and what the class holds for all its instances.
            for base in filter(_is_users, function.__mro__):
                members = {name: value for name, value in vars(base).items() if not name.startswith("_abc")}
                reached += [members.get(name) for name in ("forward", "backward", "__call__")]
                data = {
                    n: v for n, v in members.items() if not n.startswith("__") and not hasattr(v, "__get__")
                }
                self._add(SavedContainer(_Members(base), data, own=False, partial=True), depth)
                reached += map(members.get, _names(members.get("forward"), ("ATTR", "METHOD")))
            depth -= 1
        elif isinstance(function, types.MethodType):
            reached, depth = [function.__self__, function.__func__], depth - 1
        elif isinstance(function, functools.partial):
            reached, depth = [function.func, function.args, function.keywords], depth - 1
        else:
            reached = [function.__defaults__]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    self._add(SavedContainer(cell, [cell.cell_contents], own=False), depth)
            if _is_users(function):
                names = {n: function.__globals__.get(n, _ABSENT) for n in _names(function, ("GLOBAL",))}
                self._add(SavedContainer(function.__globals__, names, own=False, partial=True), depth)
        for item in reached:
            self._visit(item, depth, own=False)

    def _add(self, saved: SavedContainer, depth: int) -> None:
        self.containers.append(saved)
        for value in saved.held.values() if isinstance(saved.held, dict) else saved.held:
            self._visit(value, depth, own=saved.own)


class _Members(dict[str, Any]):
    """A class's attributes, as a partial SavedContainer reads and writes them."""

    def __init__(self, owner: type) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self._owner).get(name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


@contextlib.contextmanager
def rewound(
    model: Module, device: torch.device, earlier: ModelState, swap: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Inside, own state and generators are as they were `earlier`, and `swap` has replaced each tensor."""
    now = ModelState(model, device)
    containers = [
        *now.containers,
        *(saved._replace(held=saved.read()) for saved in earlier.containers if saved.own),
    ]
    generators = [*now.generators, *earlier.generators]
    generator_states = [generator.get() for generator in generators]
    try:
        own_earlier = {id(saved.container) for saved in earlier.containers if saved.own}
        for saved in now.containers:
            if id(saved.container) not in own_earlier:
                saved.write(swap_tensors(saved.held, swap))
        for saved in earlier.containers:
            if saved.own:
                saved.write(swap_tensors(saved.held, swap))
        for generator, generator_state in zip(earlier.generators, earlier.generator_states, strict=True):
            generator.set(generator_state)
        yield
    finally:
        for saved in containers:
            saved.write(saved.held)
        for generator, generator_state in zip(generators, generator_states, strict=True):
            generator.set(generator_state)


def swap_tensors(contents: Any, swap: Callable[[Tensor], Any]) -> Any:
    """Contents with other tensors. Nested containers are saved separately, but tuples are not."""

    def swapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return swap(value)
        if isinstance(value, tuple) and any(isinstance(item, Tensor | tuple) for item in value):
            items = list(map(swapped, value))
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    if isinstance(contents, dict):
        return {key: swapped(value) for key, value in contents.items()}
    return list(map(swapped, contents))


def _contents(container: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(container, types.CellType):
        return [container.cell_contents]
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _names(function: Any, kinds: tuple[str, ...]) -> list[str]:
    """What a function names with such instructions, in nested functions and comprehensions too."""
    codes = [function.__code__] if isinstance(function, types.FunctionType) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [name for code in codes for opname, name in _named_in(code) if opname.endswith(kinds)]


@functools.lru_cache(maxsize=4096)
def _named_in(code: types.CodeType) -> list[tuple[str, str]]:
    return [(op.opname, op.argval) for op in dis.get_instructions(code) if op.opcode in dis.hasname]


def _is_users(thing: Any) -> bool:
    """Loggers, queues and torch's own objects belong to other threads as well, and are left alone."""
    package = str(getattr(thing, "__module__", None)).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in (
        "torch",
        "numpy",
        "hpdaemon",
        "_hpdaemon",
    )


def _global_generators(device: torch.device) -> list[Generator]:
    found = [
        _as_generator(torch.default_generator),
        Generator(random, random.getstate, random.setstate, random.seed),
    ]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        found.append(Generator(numpy, lambda: numpy.get_state(legacy=False), numpy.set_state, numpy.seed))
    if device.type != "cpu":
        found.append(_as_generator(torch.get_device_module(device).default_generators[device.index]))
    return [generator for generator in found if generator is not None]


def _as_generator(item: Any) -> Generator | None:
    if isinstance(item, torch.Generator):
        return Generator(item, item.get_state, item.set_state, item.manual_seed)
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return Generator(item, item.getstate, item.setstate, item.seed)
    numpy = sys.modules.get("numpy.random")
    if numpy is not None and isinstance(item, numpy.RandomState):
        return Generator(item, lambda: item.get_state(legacy=False), item.set_state, item.seed)
    if numpy is not None and isinstance(item, numpy.Generator):
        bits = item.bit_generator
        restore = functools.partial(setattr, bits, "state")
        return Generator(item, lambda: bits.state, restore, lambda seed: restore(type(bits)(seed).state))
    return None
