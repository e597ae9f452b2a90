"""Choose the file for a call of a module's method, and give the call's arguments the names of its inputs."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stepfold.errors import UsageError
from stepfold.files.manifest import Entry
from stepfold.files.module import FileModule
from stepfold.files.naming import WRAPPING, Arguments

_AGAIN = "export it again after a call like this one"


class Binding(NamedTuple):
    file: FileModule
    given: dict[str, Any]  # by the file's names
    others: tuple[float, ...]  # the numbers that it does not take


def bind(files: Sequence[FileModule], call: Arguments, compared: bool) -> Binding:
    """`files` are the ways in which one stage was exported. The result may be `compared` with the original's."""
    if len(files) == 1:
        return _bind(files[0], call, compared)
    if exact := next((file for file in files if file.entry and file.entry.is_for(call)), None):
        return _bind(exact, call, compared)
    # It may differ from one of them only in what a file can make up for, such as a type.
    able, refusals = [], []
    for file in sorted(files, key=lambda file: not (file.entry and file.entry.has_form(call))):
        try:
            able.append(_bind(file, call, compared))
        except UsageError as refusal:
            refusals.append(refusal)
    if not able:
        raise UsageError(f"none of the ways that were exported fits this call; {_AGAIN}. {refusals[0]}")
    fitting = [item for item in able if item.file.entry and not item.file.entry.misfit(item.given)] or able[:1]
    for other in fitting[1:]:
        if other.file.path != fitting[0].file.path and not compared:
            raise UsageError(f"this call lies between {fitting[0].file.title} and {other.file.title}; {_AGAIN}")
    return fitting[0]


def _bind(file: FileModule, call: Arguments, compared: bool) -> Binding:
    entry, ports = file.entry, [port.name for port in file.inputs]
    known = {*ports, *entry.shapes, *entry.numbers} if entry else set(ports)
    given: dict[str, Any] = {}
    others: list[float] = []
    for path, value in (call.values | call.fixed | call.objects).items():
        # Other exporters flatten `added_cond_kwargs["text_embeds"]` to `text_embeds`.
        last = path.rpartition(".")[2]
        name = file.renamed.get(path) or (last if not entry and path not in ports and last in ports else path)
        if path == WRAPPING or _is_ignored(file, path):
            continue
        if path in call.values:
            others += [] if isinstance(value, Tensor) or name in ports else [value]
            given |= {name: value} if name in known or not call.is_default(path) else {}
        elif name in ports:
            given[name] = value
        elif path in call.objects:
            title = type(value).__name__
            raise file.refusal(f"it cannot take `{path}`, a {title}; list it in ignore= if that changes nothing")
        elif not _holds_constant(file, path, value, compared):
            raise file.refusal(f"it cannot take `{path}`={value!r}; list it in ignore= if that changes nothing")
    given |= call.defaults(known - given.keys())
    if entry:
        _require_way(file, entry, call, given)
    else:
        _rename_first(file, call, given)
    for name in given.keys() - known:
        raise file.unknown(name)
    return Binding(file, given, tuple(others))


def _is_ignored(file: FileModule, path: str) -> bool:
    return not file.ignored.isdisjoint((path, path.partition(".")[0]))


def _holds_constant(file: FileModule, path: str, value: Any, compared: bool) -> bool:
    if file.entry:  # Early manifests do not list a None that stands in place of another default.
        return file.entry.fixed.get(path) == repr(value) or (
            value is None and compared and path not in file.entry.fixed
        )
    # A flag such as `output_hidden_states` only asks for more outputs.
    if (wanted := path.removeprefix("output_")) != path and isinstance(value, bool):
        if value and not any(port.name.replace(".", "_").startswith(f"{wanted}_") for port in file.outputs):
            raise UsageError(f"{file.title} gives no `{wanted}`; export it again with {path}=True")
        return True
    return value is None


def _require_way(file: FileModule, entry: Entry, call: Arguments, given: dict[str, Any]) -> None:
    """An argument that is left out can change what a module does as much as one that is added."""
    supplied = {*given, *file.defaults}
    absent = [
        f"`{name}`" for name in (*entry.shapes, *entry.numbers) if not (name in supplied or _is_ignored(file, name))
    ]
    for name, text in entry.fixed.items():
        absent += [] if name == WRAPPING or name in call.fixed or _is_ignored(file, name) else [f"`{name}`={text}"]
    if absent:
        raise file.refusal(f"{absent[0]} is missing; pass it, give it a value in defaults=, or {_AGAIN}")
    if entry.autocast and entry.autocast != call.autocast:
        raise file.refusal(f"it was exported under autocast to {min(entry.autocast.values())}; use that, or {_AGAIN}")


def _rename_first(file: FileModule, call: Arguments, given: dict[str, Any]) -> None:
    """Exporters name the main input as they please: `latent_sample` for `z`."""
    first, ports = next(iter(call.parameters.values()), None), [port.name for port in file.inputs]
    if first and ports and ports[0] not in (*given, *call.parameters, *file.defaults, *file.renamed.values()):
        name = first.name + ".0" * (first.kind is inspect.Parameter.VAR_POSITIONAL)
        if name not in ports and isinstance(given.get(name), Tensor):
            given[ports[0]] = given.pop(name)
