"""Record one real forward and backward pass of a model, and replay it without a trace."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..compat import calls, dispatch, dynamo
from . import devices
from .features import needed_for
from .fingerprint import digest, fingerprint
from .host_copies import HostCopier, HostCopy, once_each, rebuild, tensors_in
from .model_state import ModelState, rewound
from .trace import Guard, tap_gradients
from .verdict import CannotJudge, explain

_COMPILES = "the script compiles, and a replay could change what is compiled"


@dataclass
class Outcome:
    #: A digest for "forward" and for "backward", or for the first alone.
    parts: dict[str, str]
    #: Why there is none for "backward".
    no_backward: str = ""
    #: The parts that ran an operator whose bits may rightly vary, with its name.
    unordered: dict[str, str] = field(default_factory=dict)


def is_sharded(model: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(module, wrappers) for module in model.modules())


def is_whole(parameter: Tensor) -> bool:
    """Not a DTensor or another wrapper, whose data is a shard or is somewhere else."""
    return not dispatch.is_wrapper(parameter) and not parameter.is_meta


def refuse_hidden_state(model: Module, device: torch.device) -> None:
    """Raise if a replay would change something that Python cannot put back."""
    for module in model.modules():
        # Setting the generator makes cuDNN draw a new dropout state, and swapping weights repacks them.
        if device.type != "cpu" and isinstance(module, torch.nn.RNNBase):
            raise CannotJudge("the device's library keeps state of its own for recurrent layers")
        defined_in = getattr(vars(module).get("forward"), "__module__", None)
        if defined_in == torch.cuda.make_graphed_callables.__module__:
            raise CannotJudge("it runs as a CUDA graph, which writes to the real buffers")


class Recording:
    """Watches for the model's next pass that has gradients on. It changes nothing that the pass computes."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.device = next((p.device for p in model.parameters()), devices.CPU)
        #: Why there is nothing to replay.
        self.why_unusable = ""
        self.began = False
        self.writes_parameters = False
        self._handles: list[Any] = []
        self._outputs: list[Tensor] | None = None
        self._output_gradients: dict[int, HostCopy] = {}
        self._gradients: dict[tuple[str, int], Tensor] = {}
        self._no_backward = ""
        self._guarded(self._install)()

    def stop(self) -> None:
        calls.stop_intercepting(self.model, self._call)
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def finish(self) -> Outcome:
        """What the real pass computed. Call it before the parameters change."""
        self.stop()
        if self.why_unusable:
            raise CannotJudge(self.why_unusable)
        if self._outputs is None:
            raise CannotJudge("no call of its forward was recorded in this step")
        with needed_for("stress_replay"):
            self._refuse_compiled()
            if calls.in_backward():
                raise CannotJudge("its optimizer steps inside the backward pass")
        self.writes_parameters = digest(self._before) != digest(self._after)
        if self.writes_parameters:
            raise CannotJudge("its forward writes to its parameters")
        if digest(self._after) != digest(map(fingerprint, self.model.parameters())):
            raise CannotJudge("its parameters changed after its forward")
        if self._threads != torch.get_num_threads():
            raise CannotJudge("the number of threads changed after its forward")
        if not self._gradients or not self._output_gradients:  # a view that is written to loses its hooks
            self._no_backward = self._no_backward or "no gradient was seen to come back through its outputs"
        return _outcome(self._outputs, self._gradients, self._no_backward)

    def replay(self, *, guarded: bool, backward: bool) -> Outcome:
        """The recorded pass again. A guard can change rounding, but must have let this pass through once."""
        return self._run(self.inputs, {}, guarded=guarded, backward=backward and not self._no_backward)

    def replay_shared(self, inputs: Any, tensors: Mapping[str, HostCopy], seed: int) -> Outcome:
        """A pass that is the same on every replica: another's inputs and buffers, and one seed."""
        if tensors.keys() != self._named.keys():
            raise CannotJudge("the replicas hold different buffers")
        theirs = {id(self._named[name]): host_copy for name, host_copy in tensors.items()}
        return self._run(inputs, theirs, guarded=True, backward=True, seed=seed)

    def named_tensors(self) -> dict[str, HostCopy]:
        """The buffers and other tensors of its modules, as they were."""
        return {name: self._host_copies[id(tensor)] for name, tensor in self._named.items()}

    def _install(self) -> None:
        if is_sharded(self.model) or not all(map(is_whole, self.model.parameters())):
            raise CannotJudge("it is sharded")
        if len({parameter.device for parameter in self.model.parameters()}) > 1:
            raise CannotJudge("it is on more than one device")
        with needed_for("stress_replay"):
            self._refuse_compiled()
            self._plain_call = calls.plain_call(self.model)
            self._compiler = dynamo.callback_getter()
            dynamo.never_compile(Recording._call)
            calls.intercept(self.model, self._call)

    def _refuse_compiled(self) -> None:
        # A compiled training function cannot be seen from the model, so any compiled graph counts.
        if calls.has_compiled() or any(
            isinstance(module, torch.jit.ScriptModule) or calls.is_intercepted(module)
            for module in self.model.modules()
        ):
            raise CannotJudge(_COMPILES)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        call = self._plain_call
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if self._compiler() is not None:  # it has made no graph of stock layers, but would of our code
            self.why_unusable = _COMPILES
            return call(*args, **kwargs)
        if self.began:
            if not self._output_gradients:  # under autocast the two passes share nodes
                self._no_backward = "its forward ran again before the backward pass"
            return call(*args, **kwargs)
        self.began = True
        self._guarded(self._before_forward)(args, kwargs)
        result = call(*args, **kwargs)
        self._guarded(self._after_forward)(list(tensors_in([args, kwargs])), result)
        return result

    def _before_forward(self, args: Any, kwargs: Any) -> None:
        refuse_hidden_state(self.model, self.device)
        self._copier = HostCopier()
        keep = once_each(self._copier.keep)
        self.inputs = rebuild((args, kwargs), keep)
        self._forward = vars(self.model).get("forward")
        calls.stop_intercepting(self.model, self._call)
        try:
            self.state = ModelState(self.model, self.device)
        finally:
            calls.intercept(self.model, self._call)
        self._host_copies = {id(tensor): keep(tensor) for tensor in self.state.tensors()}
        self._named = {
            f"{path}.{name}": value
            for path, module in self.model.named_modules()
            for name, value in (
                *vars(module).items(),
                *Module.named_buffers(module, recurse=False, remove_duplicate=False),
            )
            if id(value) in self._host_copies
        }
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._casts_cached = torch.is_autocast_cache_enabled()
        self._threads = torch.get_num_threads()
        self._before = list(map(fingerprint, self.model.parameters()))

    def _after_forward(self, inputs: list[Tensor], result: Any) -> None:
        if vars(self.model).get("forward") is not self._forward:
            raise CannotJudge("its forward is redirected for each call, as Lightning does")
        outputs = list(tensors_in(result))
        if not outputs:
            raise CannotJudge(f"its forward returns a {type(result).__name__} with no tensor in it")
        self._after = list(map(fingerprint, self.model.parameters()))
        self._outputs = list(map(fingerprint, outputs))
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        self._handles += tap_gradients(outputs, inputs, names, self._gradients, self._guarded)
        for position, output in enumerate(outputs):
            if output.grad_fn is not None:
                self._handles.append(
                    output.register_hook(self._guarded(functools.partial(self._on_output_gradient, position)))
                )

    def _on_output_gradient(self, position: int, gradient: Tensor | None) -> None:
        if position in self._output_gradients or torch.is_grad_enabled():
            self._no_backward = "the recorded pass was differentiated more than once"
        elif gradient is not None:
            self._output_gradients[position] = self._copier.keep(gradient)

    def _guarded(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """For code that runs inside the script's own step, which no exception or kernel of ours may harm."""

        def guarded(*args: Any) -> None:
            if not self.why_unusable:
                try:
                    devices.refuse_capture(self.device)
                    action(*args)
                except Exception as error:
                    self.why_unusable = explain(error)

        return guarded

    @needed_for("stress_replay")
    def _run(
        self,
        inputs: Any,
        theirs: dict[int, HostCopy],
        *,
        guarded: bool,
        backward: bool,
        seed: int | None = None,
    ) -> Outcome:
        copier = HostCopier()
        restore = once_each(lambda host_copy: host_copy.restore(self.device))

        @once_each
        def swap(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Parameter):  # the same memory, without the script's hooks or its `grad`
                return Parameter(tensor.detach(), tensor.requires_grad)
            host_copy = theirs.get(id(tensor)) or self._host_copies.get(id(tensor)) or copier.keep(tensor)
            return restore(host_copy)  # type: ignore[no-any-return]

        guard = Guard([generator.source for generator in self.state.generators], self.device)
        watching = guard.watching if guarded else contextlib.nullcontext()
        kind = self.device.type
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            rewound(self.model, self.device, self.state, swap),
        ):
            if seed is not None:
                for generator in self.state.generators:
                    generator.seed(seed)
            # Not leaves, which a forward may not write to.
            fresh = once_each(
                lambda host_copy: (
                    restore(host_copy).clone() if host_copy.requires_grad else restore(host_copy)
                )
            )
            args, kwargs = rebuild(inputs, fresh)
            with watching, torch.autocast(kind, self.autocast, self.autocast is not None, self._casts_cached):
                outputs = list(tensors_in(self.model(*args, **kwargs)))
            unordered = {"forward": guard.unordered}
            gradients: dict[tuple[str, int], Tensor] = {}
            no_backward = "" if backward else self._no_backward or "not asked for"
            if backward:
                try:
                    with watching, torch.autocast(kind, enabled=False):
                        self._backward(outputs, gradients, recorded=seed is None)
                except Exception as error:
                    no_backward = explain(error)
            unordered["backward"] = guard.unordered
            outcome = _outcome(list(map(fingerprint, outputs)), gradients, no_backward)
        outcome.unordered = {part: name for part, name in unordered.items() if name}
        return outcome

    def _backward(
        self, outputs: list[Tensor], gradients: dict[tuple[str, int], Tensor], *, recorded: bool
    ) -> None:
        if recorded:
            pairs = [
                (outputs[at], host_copy.restore(self.device))
                for at, host_copy in self._output_gradients.items()
            ]
        else:
            pairs = [(output, output.detach().clone()) for output in outputs if output.grad_fn is not None]
        for output, gradient in pairs:
            # That recorded for logits already includes what came from a loss returned beside them.
            output.register_hook(lambda _, gradient=gradient: gradient)
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        names = {id(parameter): name for name, parameter in parameters.items()}
        tap_gradients(outputs, (), names, gradients, lambda tap: tap, discard=True)
        roots, output_gradients = zip(*pairs, strict=True)
        torch.autograd.grad(roots, list(parameters.values()), output_gradients, allow_unused=True)


def _outcome(outputs: list[Tensor], gradients: dict[tuple[str, int], Tensor], no_backward: str) -> Outcome:
    parts = {"forward": digest(outputs)}
    if not no_backward:
        parts["backward"] = digest(item for edge in sorted(gradients) for item in (edge, gradients[edge]))
    return Outcome(parts, no_backward)
