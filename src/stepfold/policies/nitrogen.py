"""NitroGen (MineDojo/NitroGen): `get_action` and `get_action_with_cfg`, each as one program.

One method keeps its loops out of a graph. `prepare_input_embs` lays features out by token id, and asks the host how
many there are of each. `_lay_out` does that job with running counts and gathers, whose shapes never vary.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from stepfold.base.tensors import address
from stepfold.errors import StageError
from stepfold.policies.excerpt import Excerpt
from stepfold.runtime import readback
from stepfold.runtime.context import standing_aside
from stepfold.runtime.stage import Stage

_CLASS, _LAY_OUT = "NitroGen", "prepare_input_embs"
_LOOPS = ("get_action", "get_action_with_cfg")
# The tokenizer adds others, such as the game's name, which would each need a program of their own.
_READ = ("images", "dropped_images", "vl_token_ids", "sa_token_ids", "vl_attn_mask", "embodiment_id", "game_ids")
_IMAGE, _ACTION, _SEPARATOR, _GAME = 1, 4, 5, 6

# Context ids and dropped frames for a batch of two, with two frames of two patches each. The last three are invalid.
_PROBES = (
    ([[0, 1, 1, 1, 1, 0], [2, 3, 1, 1, 1, 1]], [[0, 0], [0, 0]]),
    ([[0, 0, 0, 6, 1, 1], [6, 1, 1, 0, 1, 1]], [[1, 0], [0, 0]]),
    ([[0, 6, 0, 0, 0, 0], [0, 6, 1, 1, 4, 0]], [[1, 1], [0, 1]]),
    ([[6, 1, 1, 5, 1, 1], [6, 1, 1, 5, 1, 1]], [[0, 0], [0, 0]]),
    ([[6, 6, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], [[0, 0], [0, 0]]),
    ([[0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], [[1, 0], [0, 0]]),
)
_PROBE_ACTIONS = [[4, 4, 0], [3, 4, 4]]


def methods(module: nn.Module) -> tuple[str, ...]:
    kind = type(module)
    if not any(base.__name__ == _CLASS for base in kind.__mro__) or not hasattr(kind, _LAY_OUT):
        return ()
    return tuple(name for name in _LOOPS if callable(getattr(kind, name, None)))


def request(arguments: list[Any]) -> tuple[list[Any], Tensor] | None:
    """Return the arguments cut down to what the loop reads, and the images; None if they are odd."""
    cut = [
        Excerpt({key: item[key] for key in _READ if key in item}, _READ)
        if type(item) is dict and "images" in item
        else item
        for item in arguments
    ]
    inputs = [item.entries for item in cut if isinstance(item, Excerpt)]
    if not inputs or not all(type(value) is Tensor for item in inputs for value in item.values()):
        return None
    first, images = inputs[0], inputs[0]["images"]
    if images.ndim != 5 or not images.is_floating_point():
        return None
    # Guidance shows both branches the same frames, as two tensors. As one, they go through the vision tower once.
    # Other entries are joined only if all are equal, since each way of sharing tensors is a program of its own.
    for other in inputs[1:]:
        same = [key for key in other if key in first and _is_same(first[key], other[key])]
        other.update({key: first[key] for key in same if key == "images" or len(same) == len(other)})
    return cut, images


@contextlib.contextmanager
def substituted(module: nn.Module) -> Iterator[CodeType]:
    """Put the stand-in in place for a block, and yield the code that it replaces."""
    state = module.__dict__
    before = {name: state[name] for name in [_LAY_OUT] if name in state}
    try:
        state[_LAY_OUT] = partial(_lay_out, module)
        yield getattr(type(module), _LAY_OUT).__code__
    finally:
        state.update(before) if before else state.pop(_LAY_OUT, None)


def verify(module: Any) -> None:
    """A whole loop's check allows for rounding, and sees one layout. This one is exact, and sees each kind."""
    theirs = getattr(module, _LAY_OUT)
    theirs = theirs.original if isinstance(theirs, Stage) else theirs
    if getattr(theirs, "__qualname__", "") != f"{_CLASS}.{_LAY_OUT}" or hasattr(theirs, "__wrapped__"):
        raise StageError(f"its {_LAY_OUT} has been replaced")
    try:
        with torch.inference_mode(), standing_aside():
            agree = all(_agrees(module, *probe, games) for probe in _PROBES for games in (True, False))
    except Exception as error:  # A changed model may lack anything.
        raise StageError(f"its {_LAY_OUT} or its attributes have changed ({error})") from error
    if not agree:
        raise StageError(f"its {_LAY_OUT} has changed")


def _lay_out(
    model: Any,
    vl_token_ids: Tensor,
    sa_token_ids: Tensor,
    vision: Tensor,
    action: Tensor,
    dropped_images: Tensor,
    game_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the context and the action tokens. A graph cannot raise, so ids that do not add up make the latter NaN."""
    patches = vision.shape[2]  # (batch, frames, patches, width)
    shown, is_image = (dropped_images == 0).flatten().cumsum(0), vl_token_ids == _IMAGE
    # The nth image token takes the nth patch of the frames that are shown.
    nth = _rank(is_image)
    frame = (shown <= (nth // patches)[..., None]).sum(-1)
    context = _take(vision, frame * patches + nth % patches, is_image)
    valid = is_image.sum() == shown[-1] * patches

    if game_ids is not None and model.game_mapping is not None:
        is_game = vl_token_ids == _GAME
        # Without a game token the ids go unread, and may be anything.
        game = model.game_embedding(game_ids * is_game.any())
        context = torch.where(is_game[..., None], game[:, None].to(context.dtype), context)
        valid = valid & ((is_game.sum(1) == 1).all() | ~is_game.any())
    is_separator = vl_token_ids == _SEPARATOR
    if (separator := getattr(model, "vis_sep_embedding", None)) is not None:
        context = torch.where(is_separator[..., None], separator.to(context.dtype), context)
    else:
        valid = valid & ~is_separator.any()

    is_action = sa_token_ids == _ACTION
    valid = valid & (is_action.sum() <= action.shape[0] * action.shape[1])
    places = torch.arange(sa_token_ids.shape[1], device=sa_token_ids.device)
    offsets = model.position_embedding(places) if model.config.add_pos_embed else action.new_zeros(1)
    return context, _take(action, _rank(is_action), is_action) + torch.where(valid, offsets, torch.nan)


def _rank(marked: Tensor) -> Tensor:
    """Number the marked places from 0, through the whole batch."""
    return marked.flatten().cumsum(0).reshape(marked.shape) - 1


def _take(features: Tensor, rows: Tensor, wanted: Tensor) -> Tensor:
    """Return those rows of the features where they are wanted, and zeros elsewhere."""
    table = features.flatten(0, -2)
    taken = torch.nn.functional.embedding(rows.clamp(0, table.shape[0] - 1), table)
    return taken.masked_fill(~wanted[..., None], 0)


def _agrees(model: Any, ids: list[list[int]], dropped: list[list[int]], games: bool) -> bool:
    weight, generator = next(model.parameters()), torch.Generator().manual_seed(0)
    vision, action = (
        (100 * torch.randn(shape, generator=generator, device="cpu")).to(weight)
        for shape in ((2, 2, 2, model.vision_hidden_size), (2, 2, model.hidden_size))
    )
    tensor = partial(torch.tensor, device=weight.device)
    game_ids = tensor([len(model.game_mapping or [None]) - 1, 0]) if games else None
    arguments = tensor(ids), tensor(_PROBE_ACTIONS), vision, action, tensor(dropped).bool(), game_ids
    ours = _lay_out(model, *arguments)
    try:
        theirs = getattr(model, _LAY_OUT)(*arguments)
    except (AssertionError, AttributeError):
        return bool(ours[1].isnan().all())
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Values on a GPU would have to be waited for, so there only views of the same memory count."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return (address(a), a.stride()) == (address(b), b.stride()) or (not readback.is_remote(a) and torch.equal(a, b))
