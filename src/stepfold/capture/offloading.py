"""Record a model whose hooks move or cast its weights round each layer.

For the length of the call, each hook's own moving is replaced. Weights that an offloader would bring are borrowed
through the tape, so a dry run moves nothing, and the graph says which weights each part of it needs. A cast is recorded
like any other operation, and the narrow weight stays as it is.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from stepfold.base import libraries
from stepfold.base.overriding import entry_swap
from stepfold.base.tensors import lender_of
from stepfold.capture.recorder import Recorder
from stepfold.capture.tape import UNSETTLED
from stepfold.weights.lender import Lender, issue_ticket
from stepfold.weights.offloaders import GroupLender, HookLender
from stepfold.weights.packed import contents_swap, is_wrapper, rebuilder


class Tickets:
    """A ticket for each of a stage's lenders, which lasts for as long as the lender is set up in the same way."""

    def __init__(self) -> None:
        self._issued: dict[Hashable, Tensor] = {}
        self._earlier: dict[Hashable, Tensor] = {}

    def begin(self) -> None:
        """Start a call. Tickets that the last one did not ask for are dropped."""
        self._earlier, self._issued = self._issued, {}

    def get(self, key: Hashable, make: Callable[[], Lender]) -> Tensor:
        if key not in self._issued:
            known = self._earlier.pop(key, None)
            self._issued[key] = known if known is not None and lender_of(known).is_current() else issue_ticket(make())
        return self._issued[key]


@contextlib.contextmanager
def through_the_tape(module: nn.Module, recorder: Recorder, tickets: Tickets) -> Iterator[None]:
    sites: dict[int, _Site] = {}
    for layer in module.modules():
        for hook in libraries.weight_hooks(layer):
            if hasattr(hook, "group"):
                ticket = tickets.get(id(hook.group), partial(GroupLender, hook.group))
                sites[id(hook.group)] = _Group(recorder, hook.group, ticket)
            elif hasattr(hook, "weights_map"):
                sites[id(hook)] = _Hook(recorder, hook, tickets.get(id(hook), partial(HookLender, hook, layer)))
            else:
                sites[id(hook)] = _Cast(recorder, hook, None)
    with contextlib.ExitStack() as stack:
        stack.callback(recorder.swaps.undo)
        stack.callback(recorder.hooks.undo)
        for site in sites.values():
            stack.callback(site.end_loan)
            for owner, name, value in site.overrides():
                recorder.hooks.add(entry_swap(vars(owner), name, value))
        yield


class _Site:
    """Stands in for one hook or group."""

    def __init__(self, recorder: Recorder, original: Any, ticket: Any) -> None:
        self._recorder, self._original, self._ticket = recorder, original, ticket
        self._swaps: list[Callable[[], None]] = []
        self._give_back: Callable[[], None] | None = None

    def overrides(self) -> list[tuple[Any, str, Any]]:
        raise NotImplementedError

    def end_loan(self) -> None:
        give_back, self._give_back = self._give_back, None
        if give_back:
            give_back()

    def _borrow(self) -> Iterator[Tensor]:
        tensors, self._give_back = self._recorder.borrow(self._ticket)
        return iter(tensors)

    def _swap(self, weight: Tensor, value: Tensor) -> None:
        recorder = self._recorder
        with recorder.aside():
            swap = contents_swap(weight, value)
            recorder.expect(value)
            self._swaps.append(recorder.swaps.add(partial(_swap_anew, recorder, weight, swap), weight))

    def _restore(self, by_library: Callable[[], object] | None = None) -> None:
        """A call that cannot be recorded may have written to its weights, and the library's own way keeps that."""
        recorder, swaps, self._swaps = self._recorder, self._swaps, []
        keep = bool(recorder.fault and by_library)
        with recorder.aside():
            recorder.swaps.end(swaps, undo=not keep)
            if by_library and keep:
                by_library()
            self.end_loan()


class _Group(_Site):
    def overrides(self) -> list[tuple[Any, str, Any]]:
        group = self._original
        offload = partial(self._restore, group.offload_)
        return [(group, "onload_", self._onload), (group, "offload_", offload), (group, "stream", None)]

    def _onload(self) -> None:
        if self._give_back:  # It has been prefetched.
            return
        lent, lender = self._borrow(), lender_of(self._ticket)
        with self._recorder.aside():
            buffers = [buffer for buffer in lender.small_buffers() if buffer.device != self._ticket.device]
        for buffer in buffers:
            self._swap(buffer, buffer.to(lender.device))
        for weight in lender.weights:
            with self._recorder.aside():
                value, dtype = rebuilder(weight)(lent) if is_wrapper(weight) else next(lent), weight.dtype
            self._swap(weight, value if value.dtype == dtype else value.to(dtype))  # A cast may have come first.


class _Hook(_Site):
    def overrides(self) -> list[tuple[Any, str, Any]]:
        hook = self._original
        before, after = partial(self._before, hook.pre_forward), partial(self._after, hook.post_forward)
        return [(hook, "pre_forward", before), (hook, "post_forward", after), (hook, "offload", False)]

    def _before(self, move_inputs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lent, lender = self._borrow(), lender_of(self._ticket)
        with self._recorder.aside():
            for (_, table, name), rebuild in zip(lender.entries(), lender.rebuilders, strict=True):
                self._swaps.append(self._recorder.swaps.add(entry_swap(table, name, rebuild(lent))))
        return move_inputs(*args, **kwargs)

    def _after(self, move_outputs: Callable[..., Any], module: nn.Module, output: Any) -> Any:
        self._restore()
        return move_outputs(module, output)


class _Cast(_Site):
    def overrides(self) -> list[tuple[Any, str, Any]]:
        links = self._original.fn_ref
        return [(links, "pre_forward", self._before), (links, "post_forward", self._after)]

    def _before(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        dtype = self._original.compute_dtype
        with self._recorder.aside():
            weights = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
        for weight in weights:
            if weight.dtype != dtype:
                self._swap(weight, weight.to(dtype))
        return args, kwargs

    def _after(self, module: nn.Module, output: Any) -> Any:
        hook = self._original
        self._restore(partial(hook.post_forward, module, output))
        with self._recorder.aside():  # A weight that has joined since, such as a LoRA's, is narrowed by its first call.
            if any(t.is_floating_point() and t.dtype != hook.storage_dtype for t in module.parameters()):
                self._recorder.give_up(UNSETTLED)
                hook.post_forward(module, output)
        return output


def _swap_anew(recorder: Recorder, weight: Tensor, swap: Callable[[], None]) -> None:
    recorder.forget(weight)
    swap()
