"""Count what torch's operations would launch on a GPU. The meta device stands for it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "sym_", "_assert")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "convolution", "_scaled_dot")


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)  # by the kernel's name
    nbytes: Counter[str] = field(default_factory=Counter)
    between: int = 0  # the bytes of kernels that are not products, convolutions or attention
    waits: int = 0

    def add(self, name: str, nbytes: int, is_product: bool) -> None:
        self.launches[name] += 1
        self.nbytes[name] += nbytes
        self.between += 0 if is_product else nbytes


def is_product(name: str) -> bool:
    return name.startswith(_PRODUCTS)


def footprint(tensors: Iterable[Any]) -> int:
    """Count each element once, however often a kernel broadcasts it or is given it."""
    sizes, whole = Counter[int](), {}
    views = {
        (id(t.untyped_storage()), t.storage_offset(), t.shape, t.stride()): t for t in tensors if torch.is_tensor(t)
    }
    for (storage, *_), tensor in views.items():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        sizes[storage] += tensor.itemsize * math.prod(size for size, step in steps if step)
        whole[storage] = tensor.untyped_storage().nbytes()
    return sum(min(size, whole[storage]) for storage, size in sizes.items())


class Counting(TorchDispatchMode):
    """Each operation that is not a view is one launch. Under `inference_mode` it sees composite ones whole."""

    def __init__(self) -> None:
        super().__init__()
        self.tally = Tally()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op is aten.scaled_dot_product_attention.default:  # The meta device would spell it out.
            with self:
                return aten._scaled_dot_product_flash_attention(*args[:3])[0]
        if op is aten.convolution.default and args[2] is not None:  # cuDNN leaves the bias to another kernel.
            with self:
                bare = op(*args[:2], None, *args[3:])
                return bare.add_(args[2].view(-1, *[1] * (bare.ndim - 2)))
        if op is not aten.rms_norm.default:  # CUDA has one kernel for it.
            with self:
                if (
                    value := op.decompose(*args, **kwargs) if _is_composite(op) else NotImplemented
                ) is not NotImplemented:
                    return value
        value = op(*args, **kwargs)
        if op is aten.convolution.default:  # cuDNN keeps a channels-last layout, and the meta device does not.
            layouts = {torch._prims_common.suggest_memory_format(item) for item in args[:2]} - {torch.contiguous_format}
            value = value.contiguous(memory_format=next(iter(layouts), torch.contiguous_format))
        read = [item for item in tree_leaves((args, kwargs)) if torch.is_tensor(item)]
        written = [item for item in tree_leaves(value) if torch.is_tensor(item)]
        if op.is_view or name.startswith(_FREE) or not any(item.is_meta for item in (*read, *written)):
            return value
        crosses = name in ("_to_copy", "copy_") and len({item.device for item in (*read, *written)}) > 1
        self.tally.waits += crosses  # To read a value on the host would raise, since there are none.
        read = read[1:] if name == "copy_" else read
        self.tally.add(name, footprint(read) + footprint(_wanted(name, written)), is_product(name))
        return value


def _is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _wanted(name: str, results: list[Tensor]) -> list[Tensor]:
    """Attention's further results are for a backward pass."""
    return results[:1] if name.startswith("_scaled_dot") else results
