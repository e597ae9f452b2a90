"""What the recorder must know about each of torch's operations."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from stepfold.base.machine import tf32
from stepfold.base.torch_private import Operation, any_autocast, attention_kernels, is_composite, schema
from stepfold.graph import aten

# Composite operations that are recorded whole, since passes and exporters know them. Any other is taken apart.
_WHOLE = frozenset(
    """linear matmul einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention layer_norm group_norm batch_norm rms_norm softmax log_softmax max_pool2d
    adaptive_avg_pool2d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_bilinear2d upsample_bicubic2d reshape flatten unflatten chunk to contiguous outer lstm gru
    fft_fftn fft_ifftn fft_fftshift fft_ifftshift""".split()
)
# What they do depends on strides, or on values that they read behind the dispatcher's back.
_UNFIT = (
    "as_strided",
    "resize",
    "set_",
    "_nested",
    "_pack_padded",
    "_pad_packed",
    "_foreach",
    "_to_sparse",
    "to_sparse",
)
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_FILLS = {"full": 1, "full_like": 1, "fill": 1, "new_full": 2, "scalar_tensor": 0}
# These read nothing of their tensor but its layout.
_DRAWS = ("rand_like", "randn_like", "randint_like", "normal_", "uniform_", "bernoulli_", "random_", "exponential_")
# Their schemas do not say that in training they drop values or update statistics.
MAY_TRAIN = ("scaled_dot", "_scaled_dot", "lstm", "gru", "batch_norm", "native_batch_norm", "cudnn_batch_norm")
_HEAVY = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv", "scaled_dot")


class Facts(NamedTuple):
    name: str
    split: bool  # into the operations that it calls
    casts_inside: bool  # autocast acts on those operations, and not on it
    unfit: bool
    scalar: int  # the argument that may become an input of the graph, or -1
    writes: tuple[tuple[int, str], ...]  # the arguments that it edits
    reshapes: bool  # it changes a tensor's shape in place
    random: bool
    tells: bool
    collective: bool


@cache
def facts(op: Operation) -> Facts:
    name, tags, arguments = op.overloadpacket.__name__, op.tags, schema(op).arguments
    writes = tuple((i, item.name) for i, item in enumerate(arguments) if item.alias_info and item.alias_info.is_write)
    plain = name.removesuffix("_") if op.namespace == "aten" and not any(item.is_out for item in arguments) else ""
    returns = [str(item.type) for item in schema(op).returns]
    unfit = name.startswith(_UNFIT) or op is aten.tensor_split.tensor_indices_or_sections
    unfit |= (collective := "c10d" in op.namespace)  # Some are recorded in another form. See `collectives`.
    checks = name == "_linalg_check_errors"  # Code often catches what it raises.
    return Facts(
        name,
        split=is_composite(op) and not unfit and (name not in _WHOLE or bool(writes)),
        casts_inside=is_composite(op) and name.startswith(("einsum", "upsample", "_upsample", "adaptive")),
        unfit=unfit or len(writes) > 1,
        scalar=1 if plain in _ARITHMETIC else _FILLS.get(plain, -1),
        writes=writes,
        reshapes=torch.Tag.inplace_view in tags,
        random=torch.Tag.nondeterministic_seeded in tags and not name.startswith(MAY_TRAIN),
        tells=torch.Tag.dynamic_output_shape in tags or checks or any("Tensor" not in kind for kind in returns),
        collective=collective,
    )


def is_heavy(op: Any) -> bool:
    return isinstance(op, Operation) and facts(op).name.startswith(_HEAVY)


def is_pure_draw(name: str, tensors: int) -> bool:
    """Tell whether a random operation on this many tensors gives values that depend on none of them."""
    return tensors == (name in _DRAWS)


def named_arguments(op: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((item.name for item in schema(op).arguments), args, strict=False)) | dict(kwargs)


def is_training(op: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    given = named_arguments(op, args, kwargs)
    drops = given.get("dropout_p") or (given.get("train") and given.get("dropout"))
    return bool(drops or (given.get("training") and given.get("running_mean") is not None))


@cache
def functional(op: Operation) -> Operation | None:
    """Return the operation that gives what an in-place one writes."""

    def signature(item: Operation) -> list[Any]:
        return [(str(part.type), part.kwarg_only) for part in schema(item).arguments if not part.is_out]

    packet: Any = getattr(getattr(torch.ops, op.namespace), facts(op).name.removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((item for item in overloads if not schema(item).is_mutable and signature(item) == signature(op)), None)


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """Return each kind of device for which autocast is on, with its type."""
    kinds = ("cpu", "cuda", "mps", "xpu") if any_autocast() else ()
    return tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)])


def switches() -> tuple[Any, ...]:
    """Return the settings of torch that change what an operation does."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return (
        modes,
        torch.get_num_threads(),
        tf32(),
        attention_kernels(),
        *(autocasts() if any_autocast() else ()),
    )
