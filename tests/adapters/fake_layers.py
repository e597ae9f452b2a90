"""ComfyUI's ways to store and fetch weights, by the same names. It stands for `comfy.ops` and for comfy-aimdo.

All that is fetched goes into one buffer, which is spoilt when it is given back.
"""

import sys
from collections import Counter

import fake_comfyui as comfy
import torch
from torch import nn
from torch.nn import functional as F

FP8, WIDTH = torch.float8_e4m3fn, comfy.WIDTH
BUFFER = torch.zeros(2**16, dtype=torch.uint8)
fetches, pages, pinned = Counter(), {}, set()


def install(monkeypatch):
    for name in ("comfy.ops", "comfy.model_prefetch", "comfy_aimdo.model_vbar"):
        monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    for table in (fetches, pages, pinned):
        table.clear()


class Scaled(torch.Tensor):
    def __new__(cls, data, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.float32)
        made._qdata, made._scale = data, scale
        return made

    def dequantize(self):
        return self._qdata.float() * self._scale

    def __tensor_flatten__(self):
        return ["_qdata", "_scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(inner["_qdata"], inner["_scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op.overloadpacket in (torch.ops.aten.detach, torch.ops.aten.to):
            return Scaled(args[0]._qdata, args[0]._scale.clone())
        return op(*[item.dequantize() if type(item) is cls else item for item in args], **kwargs or {})


class Packed(torch.Tensor):
    """ComfyUI-GGUF's."""

    def detach(self):
        return self

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.patches = self.patches.copy()
        return moved


def stored(weight, kind):
    if kind == "gguf":
        packed = (weight * 128).to(torch.int8).as_subclass(Packed)
        packed.patches = []
        return packed
    return Scaled((weight * 64).to(FP8), torch.tensor(1 / 64)) if kind == "scaled" else weight.to(kind)


def widened(weight, dtype):
    return weight.dequantize() if type(weight) is Scaled else weight.to(dtype)


class Patch:
    def __init__(self, key, patches):
        self.key, self.patches = key, patches

    def __call__(self, weight):
        for strength, up, down in self.patches[self.key]:
            weight += strength * (up @ down)
        return weight


def vbar_fault(place):
    pinned.add(place)
    return pages.setdefault(place, object())


vbar_unpin = pinned.remove


def vbar_signature_compare(a, b):
    return a is b


def cast_modules_with_vbar(s):
    """A call that fills the pages computes with the LoRA's sum before it is rounded."""
    signature, patch = vbar_fault(s._v), s.weight_lowvram_function
    if signature is s._v_signature:
        return s._v_weight
    weight = patch(widened(s.weight, torch.float32).clone()) if patch else s.weight
    vars(s).update(_v_signature=signature, _v_weight=stored(weight, s.kind) if patch else weight)
    return weight


def copy_in(s):
    assert not BUFFER[0], "the buffer is in use"
    fetches[s.name] += 1
    weight, BUFFER[0] = cast_modules_with_vbar(s) if hasattr(s, "_v") else s.weight, 1
    data = weight._qdata if type(weight) is Scaled else weight
    data = BUFFER[64:][: data.nbytes].view(data.dtype).view(data.shape).copy_(data)
    return Scaled(data, weight._scale) if type(weight) is Scaled else data


def cast_bias_weight(s, input=None, dtype=None, device=None, bias_dtype=None, offloadable=False, **_):
    away, dtype = hasattr(s, "_v") or hasattr(s, "prev_comfy_cast_weights"), dtype or input.dtype
    weight = copy_in(s) if away else s.weight
    if s.weight_function or weight.dtype != dtype:
        weight = widened(weight, dtype).clone()
    for function in s.weight_function:
        weight = function(weight)
    return weight, s.bias.to(bias_dtype or dtype), away


def uncast_bias_weight(s, weight, bias, away):
    if away:
        BUFFER.fill_(255)[0] = 0
        pinned.discard(getattr(s, "_v", None))


def make_prefetch_queue(blocks):
    return blocks


class Linear(nn.Linear):
    comfy_cast_weights, weight_function, bias_function = True, (), ()

    def __init__(self, rows, columns, kind):
        super().__init__(columns, rows)
        self.kind, self.weight = kind, nn.Parameter(stored(self.weight.detach(), kind), requires_grad=False)

    def forward(self, x):
        weight, bias, stream = cast_bias_weight(self, x, offloadable=True)
        x = F.linear(x, weight, bias)
        uncast_bias_weight(self, weight, bias, stream)
        return x


class GGMLLayer(Linear):
    def is_ggml_quantized(self):
        return True

    def cast_bias_weight(self, input):
        packed = self.weight.to(input.device)
        weight = torch.Tensor(packed.data.type(input.dtype)) / 128
        for patch in packed.patches:
            weight = patch(weight)
        return weight, self.bias

    def forward(self, x):
        return F.linear(x, *self.cast_bias_weight(x))


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        shapes = {"time": (64, 1), "text": (64, WIDTH), "up": (64, WIDTH), "middle": (64, 64), "down": (WIDTH, 64)}
        for name, shape in shapes.items():
            self.add_module(name, layer := (GGMLLayer if kind == "gguf" else Linear)(*shape, kind))
            layer.name = name
        self.norm = nn.LayerNorm(64)

    def forward(self, x, timesteps, context, control=None, transformer_options=None):
        self.prefetch(make_prefetch_queue([self.middle]))
        h = self.up(x) * self.time(timesteps[:, None, None]) + self.text(context).mean(1, keepdim=True)
        return self.down(self.middle(self.norm(h)).tanh())

    def prefetch(self, queue):
        for layer in queue or ():
            if hasattr(layer, "_v"):
                vbar_fault(layer._v)


class Patcher(comfy.ModelPatcher):
    """`how` is "whole", "partly" or "dynamic". The last two prepare the model again for every request."""

    def __init__(self, kind, how):
        super().__init__(comfy.BaseModel())
        self.model.diffusion_model, self.how, self.dynamic = Network(kind), how, how == "dynamic"

    def load(self):
        model, network = self.model, self.model.diffusion_model
        dirty = model.current_weight_patches_uuid != self.patches_uuid
        if dirty and not self.dynamic:
            self.unload()
        if self.dynamic:
            network.norm.weight = nn.Parameter(network.norm.weight.clone())
        for name, layer in list(network.named_children())[:-1] if dirty or self.dynamic else ():
            key = f"diffusion_model.{name}"
            patches = [Patch(key, self.patches)] if key in self.patches else []
            if self.dynamic:
                vars(layer).setdefault("_v", (name,))
                layer.weight_function, layer.weight_lowvram_function = [], next(iter(patches), None)
                layer._pin_state, layer._v_signature = {}, None if dirty else layer._v_signature
            elif layer.kind == "gguf":
                layer.weight.patches = patches
            else:
                layer.weight_function = patches
            if self.how == "partly" and name != "up":
                layer.prev_comfy_cast_weights = True
        model.model_lowvram, model.current_weight_patches_uuid = self.how == "partly", self.patches_uuid

    def unload(self):
        if not self.dynamic:
            return super().unload()
        pages.clear()
        for layer in self.model.modules():
            for function in getattr(layer, "weight_function", ()):
                function.move_to(torch.device("meta"))  # the host, as far as the nodes can tell
