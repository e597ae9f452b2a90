"""What a module holds, as far as recording one of its calls needs to know."""

from functools import cached_property

from torch import Tensor, nn

from stepfold.base.libraries import has_cache
from stepfold.weights.packed import is_subclass, parts


class Inventory:
    def __init__(self, module: nn.Module | None = None) -> None:
        self._tensors = [*module.parameters(), *module.buffers()] if module is not None else []
        self.packed = list(filter(is_subclass, self._tensors))
        self.cached = module is not None and has_cache(module)

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self._tensors)

    def is_weight(self, tensor: Tensor) -> bool:
        """Tell a tensor that is a weight however often it changes."""
        return isinstance(tensor, nn.Parameter) or id(tensor) in self.inside

    def is_state(self, tensor: Tensor) -> bool:
        """Tell a tensor that can be expected to change before it has: what a cache keeps is not the module's."""
        return self.cached and not self.is_weight(tensor) and id(tensor) not in self._own

    @cached_property
    def inside(self) -> set[int]:
        """The ids of the packed weights and of the tensors in them."""
        return {id(part) for weight in self.packed for part in parts(weight)}

    @cached_property
    def _own(self) -> set[int]:
        return set(map(id, self._tensors))
