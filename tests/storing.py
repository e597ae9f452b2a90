"""The ways in which people store and move a model's weights, on a small Flux, with a stand-in for a device's memory."""

import diffusers as df
import pytest
import torch
from accelerate import cpu_offload, disk_offload
from diffusers.hooks.group_offloading import ModuleGroup
from peft import LoraConfig
from torch import nn

from stepfold.base.tensors import aliases
from stepfold.weights.packed import leaves

CPU, WIDTH = torch.device("cpu"), 64


def flux():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return df.FluxTransformer2DModel(in_channels=16, num_layers=2, num_single_layers=2, **sizes, **text).eval()


def request(model, seed, steps=4, rows=6, each=lambda: None, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x, prompt, pooled = (torch.randn(size, generator=generator) for size in ((1, rows, 16), (1, 5, 32), (1, 32)))
    x, prompt, pooled = (item.to(device, dtype) for item in (x, prompt, pooled))
    ids = {"img_ids": torch.arange(3.0 * rows).view(rows, 3).to(device), "txt_ids": torch.zeros(5, 3, device=device)}
    for t in torch.linspace(1, 0.1, steps, device=device):
        x = x - 0.3 * model(x, prompt, pooled, t.expand(1), **ids).sample
        each()
    return x


def add_lora(model):
    torch.manual_seed(1)
    model.add_adapter(LoraConfig(r=4, init_lora_weights=False, target_modules=["to_q", "norm1.linear"]), "style")


def _block_layers(model):
    return [(name, item) for name, item in model.named_modules() if type(item) is nn.Linear and "blocks" in name]


def gguf(model, _):
    library = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = library.GGMLQuantizationType.Q8_0
    for name, layer in _block_layers(model):
        made = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=layer.weight.dtype)
        data = torch.from_numpy(library.quantize(layer.weight.detach().float().numpy(), kind).copy())
        made.weight, made.bias = GGUFParameter(data, quant_type=kind), layer.bias
        model.set_submodule(name, made.eval())


def torchao(model, _):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(model, library.Int8WeightOnlyConfig())


def quanto(model, _):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights="qint8")
    library.freeze(model)


def nf4(model, _):
    library = pytest.importorskip("bitsandbytes")
    for name, layer in _block_layers(model):
        made = library.nn.Linear4bit(layer.in_features, layer.out_features, True, torch.float32, quant_type="nf4")
        made.load_state_dict(layer.state_dict())
        model.set_submodule(name, made.to("cpu").eval())


def _group(**settings):
    return lambda model, _: model.enable_group_offload(CPU, CPU, **settings)


WAYS = {
    "lora": lambda model, _: add_lora(model),
    **{way.__name__: way for way in (gguf, torchao, quanto, nf4)},
    "fp8": lambda model, _: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "blocks": _group(num_blocks_per_group=1),
    "pairs": _group(num_blocks_per_group=2),
    "leaves": _group(offload_type="leaf_level"),
    "disk": lambda model, path: _group(num_blocks_per_group=1, offload_to_disk_path=str(path))(model, path),
    "sequential": lambda model, _: cpu_offload(model, CPU),
    "sequential from disk": lambda model, path: disk_offload(model, path, CPU),
}


class Device:
    """Makes a group's moves real ones: a tensor is copied to get here, and the copy is spoilt when it leaves."""

    def __init__(self, monkeypatch):
        self.fetched = self.peak = 0
        self._copies = {}
        transfer, offload = ModuleGroup._transfer_tensor_to_device, ModuleGroup._offload_to_memory

        def onto(group, tensor, source, stream):
            if hasattr(source, "__tensor_flatten__"):
                return transfer(group, tensor, source, stream)
            self._copies[id(tensor)] = tensor, copy = tensor, source.as_subclass(torch.Tensor).clone()
            self.fetched += copy.nbytes
            self.peak = max(self.peak, self.resident)
            transfer(group, tensor, copy, stream)

        def off(group):
            inside = [tensor for module in group.modules for tensor in (*module.parameters(), *module.buffers())]
            tensors = [*inside, *group.parameters, *group.buffers]
            for tensor in [leaf for item in tensors for leaf in leaves(item)]:
                if aliases(tensor, [copy for _, copy in self._copies.values()]):
                    tensor.data = tensor.data.clone()
            found = [self._copies.pop(id(item), None) for item in tensors]
            offload(group)
            for _, copy in filter(None, found):
                copy.untyped_storage().fill_(0x7F)

        monkeypatch.setattr(ModuleGroup, "_transfer_tensor_to_device", onto)
        monkeypatch.setattr(ModuleGroup, "_offload_to_memory", off)

    @property
    def resident(self):
        return sum(copy.nbytes for _, copy in self._copies.values())

    def count(self):
        """Return the bytes fetched since the last count."""
        fetched, self.fetched = self.fetched, 0
        return fetched
