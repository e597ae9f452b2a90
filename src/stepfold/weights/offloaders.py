"""The lenders of diffusers' group offloading and of accelerate's hooks. Each has the library move the weights."""

import contextlib
import copy
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.torch_private import as_class, without_subclasses
from stepfold.weights.lender import Lender, Lent
from stepfold.weights.packed import Rebuild, is_subclass, leaves, rebuilder


class GroupLender(Lender):
    """A group moves all that it has. So a copy of it moves stand-ins, for just the tensors that are wanted.

    The copy leaves the host's tensors where they are, which saves moving the weights back.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._settings, self.early = group, copy.copy(group), group.stream is not None
        self.weights = self._weights()
        super().__init__(torch.device(group.onload_device))

    def look(self) -> tuple[Sequence[Tensor], Hashable]:
        group, weights = self._group, self._weights()
        settings = group.onload_device, group.stream, group.record_stream, group.low_cpu_mem_usage
        if group.offload_to_disk_path is not None:
            return (), (settings, _file_stamp(group.safetensors_file_path), len(weights))
        homes = [leaf for weight in weights for leaf in leaves(group.cpu_param_dict.get(weight, weight))]
        return homes, (settings, _kinds(homes))

    def fetch(self, wanted: Sequence[int] | None) -> Lent:
        part = copy.copy(self._settings)
        part.modules, part.buffers, part.non_blocking, part.keep_cpu_copies = [], [], self.early, True
        sources = self.homes if part.offload_to_disk_path is None else self.weights
        sources = sources if wanted is None else [sources[i] for i in wanted]
        part.parameters = [as_class(Tensor, source) for source in sources]
        if part.offload_to_disk_path is None:
            part.cpu_param_dict = {item: item.detach() for item in part.parameters}
        else:
            part.tensor_to_key = dict(zip(part.parameters, map(part.tensor_to_key.get, sources), strict=True))
            part.key_to_tensor = {key: item for item, key in part.tensor_to_key.items()}
        part.onload_()
        return [item.detach() for item in part.parameters], part.offload_

    def wait(self) -> None:
        if self.early:
            self._settings.stream.synchronize()

    def small_buffers(self) -> list[Tensor]:
        """Return the tensors that it does not lend, since a model may replace them at every call."""
        return list(filter(_is_small, self._buffers())) if self._group.offload_to_disk_path is None else []

    def _weights(self) -> list[Tensor]:
        group = self._group
        if group.offload_to_disk_path is not None:  # A weight that has joined since, such as a LoRA's, stays put.
            return list(group.tensor_to_key)
        parameters = [*(item for module in group.modules for item in module.parameters()), *group.parameters]
        buffers = [item for item in self._buffers() if not _is_small(item)]
        return list({id(tensor): tensor for tensor in (*parameters, *buffers)}.values())

    def _buffers(self) -> list[Tensor]:
        return [*(item for module in self._group.modules for item in module.buffers()), *self._group.buffers]


class HookLender(Lender):
    """The tensors of one module, which are on the meta device between its calls."""

    def __init__(self, hook: Any, module: nn.Module) -> None:
        self._hook, self._settings, self._module = hook, copy.copy(hook), module
        self.rebuilders: list[Rebuild] = []  # of each entry's weight
        super().__init__(torch.device(hook.execution_device))

    def entries(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yield each tensor's full name, the table that holds it, and its name there."""
        hook = self._hook
        for prefix, module in self._module.named_modules() if hook.place_submodules else [("", self._module)]:
            for table in (module._parameters, module._buffers)[: 1 + hook.offload_buffers]:
                for name, tensor in table.items():
                    if tensor is not None and name not in module._non_persistent_buffers_set:
                        yield f"{prefix}.{name}".lstrip("."), table, name

    def look(self) -> tuple[Sequence[Tensor], Hashable]:
        homes, stamps, shelf, prefix = list[Tensor](), list[Hashable](), self._hook.weights_map, ""
        while hasattr(shelf, "prefix"):
            shelf, prefix = shelf.dataset, shelf.prefix + prefix
        in_memory = getattr(shelf, "state_dict", shelf)
        for name, table, own in self.entries():
            stamps.append((name, table[own].dtype))
            if (key := prefix + name) in in_memory:
                homes += leaves(in_memory[key])
            else:
                path = shelf.index[key].get("safetensors_file") or os.path.join(shelf.save_folder, f"{key}.dat")
                stamps.append(_file_stamp(path))
        return homes, (self._hook.execution_device, *stamps, _kinds(homes))

    def fetch(self, wanted: Sequence[int] | None) -> Lent:
        hook = copy.copy(self._settings)
        # To look for tied weights it would take their addresses, which the watch on them counts as a write.
        hook.io_same_device, hook.tied_params_map, hook.tied_params_names = False, None, set()
        with leaving_no_trace([(self._module, hook)]):
            hook.pre_forward(self._module)
            weights = [table[name] for _, table, name in self.entries()]
            hook.post_forward(self._module, None)
        self.rebuilders = self.rebuilders or list(map(rebuilder, weights))
        tensors = [as_class(Tensor, leaf) for weight in weights for leaf in leaves(weight)]
        return tensors if wanted is None else [tensors[i] for i in wanted], lambda: None


@contextlib.contextmanager
def leaving_no_trace(hooks: Sequence[tuple[nn.Module, Any]]) -> Iterator[None]:
    """accelerate's hooks leave new, equal objects behind, which guards would take for a change. Put the old back."""
    hooks = [(layer, hook) for layer, hook in hooks if hasattr(hook, "weights_map")]
    layers = [item for layer, hook in hooks for item in (layer.modules() if hook.place_submodules else [layer])]
    tables = [*(vars(hook) for _, hook in hooks), *(t for layer in layers for t in (layer._parameters, layer._buffers))]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)


def _is_small(buffer: Tensor) -> bool:
    return not is_subclass(buffer) and buffer.nbytes <= 2**12


def _kinds(tensors: Sequence[Tensor]) -> Hashable:
    with without_subclasses():
        return tuple([(tensor.dtype, tensor.size()) for tensor in tensors])


def _file_stamp(path: str) -> Hashable:
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns
