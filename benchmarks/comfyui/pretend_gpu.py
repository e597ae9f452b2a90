"""ComfyUI nodes that have its own code stream weights on a machine with no GPU. The server copies this file too.

The pretend device is `cpu:0`. Its memory is ordinary, and whatever ComfyUI gives back is filled with NaNs at once.
"""

import contextlib
import ctypes
import itertools
import mmap
from collections.abc import Iterator
from typing import Any
from unittest import mock

import comfy.controlnet
import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy_aimdo.host_buffer
import comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import comfy_aimdo.vram_buffer
import folder_paths
import torch
from comfy.cli_args import args

DEVICE = torch.device("cpu", 0)
POISON = 0xFF  # a NaN in every floating type
SHARE = ("FLOAT", {"tooltip": "Of the weights, how much fits."})
fetched = {"bytes": 0}
_serials = itertools.count()


class Memory:
    """Stands in for aimdo's buffers."""

    def __init__(self, size: int = 0, *_: Any) -> None:
        self.size, self._pages = 0, mmap.mmap(-1, min(size, 2**32) or 1)

    def get(self, size: int, offset: int) -> tuple["Memory", int, int]:
        self.size = max(self.size, offset + size)
        return self, offset, size

    def window(self, offset: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8, count=size, offset=offset)


class Pages(Memory):
    """Stands in for aimdo's `ModelVBAR`. A weight that is not pinned is kept elsewhere."""

    share = 1.0

    def __init__(self, size: int, device: int) -> None:
        super().__init__(size)
        self._kept: dict[int, tuple[bytes, torch.Tensor | None]] = {}  # each resident weight's signature and bytes

    def alloc(self, size: int) -> tuple[Memory, int, int]:
        return self.get(size, self.size)

    def fault(self, offset: int, size: int) -> bytes | None:
        if offset + size > self.share * self.size:
            return None
        signature, contents = self._kept.get(offset) or (next(_serials).to_bytes(8), None)
        if contents is not None:
            self.window(offset, size).copy_(contents)
        self._kept[offset] = signature, None
        return signature

    def unpin(self, offset: int, size: int) -> None:
        signature, contents = self._kept[offset]
        assert contents is None, "it was not pinned"
        self._kept[offset] = signature, self.window(offset, size).clone()
        self.window(offset, size).fill_(POISON)

    def free_memory(self, size: float) -> int:
        assert all(contents is not None for _, contents in self._kept.values()), "a weight was left pinned"
        freed = self.loaded_size()
        self._kept.clear()
        return freed

    def loaded_size(self) -> int:
        return sum(len(contents) for _, contents in self._kept.values() if contents is not None)

    def prioritize(self) -> None:
        pass


class MappedFile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def get_file_handle(self) -> None:
        pass

    bounce = get_file_handle


class Stream(contextlib.nullcontext[None]):
    def wait_stream(self, _: Any) -> None:
        """ComfyUI calls it once a layer has run."""
        if (buffer := management.STREAM_CAST_BUFFERS.get(self)) is not None:
            buffer.view(torch.uint8).fill_(POISON)
        if (memory := management.STREAM_AIMDO_CAST_BUFFERS.get(self)) is not None:
            memory.window(0, memory.size).fill_(POISON)

    def synchronize(self) -> None:
        pass


def _counted(layer: Any) -> torch.device:
    fetched["bytes"] += layer.weight.nbytes
    return DEVICE


def install() -> None:
    """Nothing changes for a model that has not been through one of the nodes."""
    cast, is_cpu, load = (
        comfy.ops.cast_bias_weight,
        management.is_device_cpu,
        management.LoadedModel.model_use_more_vram,
    )
    streams = itertools.cycle([Stream(), Stream()])

    def cast_bias_weight(s: Any, *given: Any, **named: Any) -> Any:
        """A tensor never says that it is on the pretend device."""
        if hasattr(s, "_v") or (hasattr(s, "prev_comfy_cast_weights") and not getattr(s, "comfy_patched_weights", 0)):
            named["device"] = _counted(s)
        return cast(s, *given, **named)

    def load_what_fits(loaded: Any, extra: float, **named: Any) -> Any:
        patcher = loaded.model
        if share := getattr(patcher.model, "share_that_fits", None):
            extra = share * patcher.model_size() - patcher.loaded_size()
        return load(loaded, extra, **named)

    args.cuda_malloc, args.disable_pinned_memory = False, True
    comfy.ops.cast_bias_weight, management.LoadedModel.model_use_more_vram = cast_bias_weight, load_what_fits
    management.is_device_cpu = lambda device: is_cpu(device) and device != DEVICE
    management.unload_all_models = lambda: [
        management.free_memory(1e30, item) for item in (torch.device("cpu"), DEVICE)
    ]
    management.get_offload_stream = lambda device: next(streams) if device == DEVICE else None
    comfy_aimdo.model_vbar.ModelVBAR, comfy_aimdo.model_mmap.ModelMMAP = Pages, MappedFile
    comfy_aimdo.host_buffer.HostBuffer = comfy_aimdo.vram_buffer.VRAMBuffer = Memory
    comfy_aimdo.torch.aimdo_to_tensor = lambda place, device: place[0].window(*place[1:])


@contextlib.contextmanager
def dynamic_vram() -> Iterator[None]:
    with (
        mock.patch.object(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic),
        mock.patch.object(comfy.memory_management, "aimdo_enabled", True),
    ):
        yield


def with_share(patcher: Any, share: float) -> Any:
    patcher._vbar_get(create=True).share = share
    return patcher


class LoadPartly:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "share": SHARE}}

    def run(self, model: Any, share: float) -> tuple[Any]:
        model.detach()
        model.model.share_that_fits = share
        return (model,)


class LoadStreamed:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"name": ("STRING",), "share": SHARE}}

    def run(self, name: str, share: float) -> tuple[Any]:
        options = {"load_device": DEVICE} | ({"dtype": torch.float8_e4m3fn} if name.startswith("fp8") else {})
        with dynamic_vram():
            model = comfy.sd.load_diffusion_model(folder_paths.get_full_path("diffusion_models", name), options)
        return (with_share(model, share),)


class StreamedVAE:
    """Its file is in half precision, and it computes in single."""

    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def run(self, vae: Any) -> tuple[Any]:
        weights = {name: weight.half() for name, weight in vae.get_sd().items()}

        def load(**_: Any) -> Any:
            with dynamic_vram():
                return comfy.sd.VAE(dict(weights), DEVICE, vae.settings, torch.float32)

        streamed = load()
        with_share(streamed.patcher, 0.5).cached_patcher_init = lambda **_: load().patcher, ()
        return (streamed,)


class StreamedControlNet:
    RETURN_TYPES, FUNCTION = ("CONTROL_NET",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"control_net": ("CONTROL_NET",)}}

    def run(self, control_net: Any) -> tuple[Any]:
        with dynamic_vram():
            streamed = comfy.controlnet.ControlNet(control_net.control_model, load_device=DEVICE)
        with_share(streamed.control_model_wrapped, 0.5)
        return (streamed,)


class Fetched:
    """Says how many bytes of weights layers have asked for since it last ran. It can then take all pages away."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"after": ("IMAGE",), "evict": ("BOOLEAN",)}}

    def run(self, after: torch.Tensor, evict: bool) -> dict[str, Any]:
        for patcher in management.loaded_models() if evict else ():
            if patcher.is_dynamic():
                patcher.partially_unload(None, 1)
        count, fetched["bytes"] = fetched["bytes"], 0
        return {"ui": {"bytes": [count]}}


install()
_NODES = LoadPartly, LoadStreamed, StreamedVAE, StreamedControlNet, Fetched
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
