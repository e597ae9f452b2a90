"""As much of ComfyUI as the nodes meet, by the same names: patchers that share a model, wrappers, and a sampler."""

import copy
import sys
import uuid
from types import ModuleType, SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

WIDTH = 8


def install(monkeypatch, folder):
    """Make ComfyUI's modules importable, with its data in `folder`."""
    roots = []

    def files(_):
        return {str(path.relative_to(root)): path for root in roots for path in (folder / root).rglob("*.*")}

    paths = {
        "models_dir": str(folder / "models"),
        "get_output_directory": lambda: str(folder / "output"),
        "add_model_folder_path": lambda _, path: roots.append(path),
        "get_filename_list": lambda kind: sorted(files(kind)),
        "get_full_path": lambda kind, name: files(kind).get(name),
    }
    sampling = {
        "fix_empty_latent_channels": lambda _, latent: latent,
        "sample": lambda model, noise, steps, *rest, **_: sample(model, noise, rest[3], steps),
    }
    attention = {"attention_pytorch": F.scaled_dot_product_attention, "attention_sub_quad": optimized_attention}
    contents = {"folder_paths": paths, "comfy": {}, "comfy.sample": sampling, "comfy.ldm.modules.attention": attention}
    for name, members in contents.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(members)
    sys.modules["comfy"].sample = sys.modules["comfy.sample"]
    monkeypatch.delitem(sys.modules, "stepfold.adapters.comfyui.nodes", raising=False)


def optimized_attention(q, k, v):
    return (q @ k.mT * WIDTH**-0.5).softmax(-1) @ v


class WrapperExecutor:
    def __init__(self, function, owner, wrappers):
        self.function, self.class_obj, self.wrappers = function, owner, wrappers

    def __call__(self, *args, **kwargs):
        if not self.wrappers:
            return self.function(*args, **kwargs)
        return self.wrappers[0](WrapperExecutor(self.function, self.class_obj, self.wrappers[1:]), *args, **kwargs)


def wrappers_for(kind, options):
    return list(options.get("wrappers", {}).get(kind, {}).values())


class Network(nn.Module):
    def __init__(self, anima):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.wide = nn.Sequential(nn.Linear(WIDTH, 2**14), nn.Linear(2**14, WIDTH))
        self.attend, self.anima = optimized_attention, anima
        if anima:
            self.llm_adapter = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, timesteps, context, control=None, transformer_options=None):
        executor = WrapperExecutor(self._forward, self, wrappers_for("diffusion_model", transformer_options))
        return executor(x, timesteps, context, control, transformer_options)

    def _forward(self, x, timesteps, context, control=None, transformer_options=None):
        transformer_options["original_shape"] = list(x.shape)
        if self.anima:
            self.affline_scale_log_info, self.affline_emb, self.crossattn_emb = {}, timesteps + 1, context
        h = self.attend(self.query(x + timesteps[:, None, None]), self.key(context), self.value(context))
        if control:
            h += control["middle"].pop()
        for patch in transformer_options.get("patches", {}).get("middle", []):
            h = patch(h, dict(transformer_options))
        if patch := transformer_options.get("patches_replace", {}).get(("middle", 0)):
            h = patch(h, transformer_options)
        return self.wide(h)


class BaseModel(nn.Module):
    def __init__(self, anima=False):
        super().__init__()
        self.diffusion_model, self.current_patcher = Network(anima), None
        self.model_sampling = SimpleNamespace(timestep=torch.clone)

    def extra_conds(self, cross_attn):
        return getattr(self.diffusion_model, "llm_adapter", nn.Identity())(cross_attn)

    def apply_model(self, x, t, context, control, transformer_options):
        executor = WrapperExecutor(self._apply_model, self, wrappers_for("apply_model", transformer_options))
        return executor(x, t, context, control, transformer_options)

    def _apply_model(self, x, t, context, control, transformer_options):
        return self.diffusion_model(x, t, context=context, control=control, transformer_options=transformer_options)


class ModelPatcher:
    load_device, cached_patcher_init, dynamic = torch.device("cpu"), None, False

    def __init__(self, model):
        self.model, self.backup = model.eval(), {}
        model.model_lowvram, model.current_weight_patches_uuid = False, None
        self.patches, self.object_patches, self.weight_wrapper_patches, self.hook_patches = {}, {}, {}, {}
        self.wrappers, self.callbacks, self.attachments, self.options, self.model_options = {}, {}, {}, {}, {}
        self.patches_uuid = uuid.uuid4()

    def is_dynamic(self):
        return self.dynamic

    def clone(self, disable_dynamic=False):
        twin = self.cached_patcher_init() if disable_dynamic else copy.copy(self)
        for name in ("patches", "object_patches", "attachments", "options", "model_options"):
            setattr(twin, name, dict(getattr(self, name)))
        for name in ("wrappers", "callbacks"):
            setattr(twin, name, {kind: dict(items) for kind, items in getattr(self, name).items()})
        return twin

    def with_lora(self, layer, change):
        twin = self.clone()
        twin.patches[f"diffusion_model.{layer}"], twin.patches_uuid = change, uuid.uuid4()
        return twin

    def with_options(self, **options):
        twin = self.clone()
        twin.options |= options
        return twin

    def load(self):
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            self.unload()
            for name, change in self.patches.items():
                layer = self.model.get_submodule(name)
                self.backup[name], layer.weight = layer.weight, nn.Parameter(layer.weight + change)
            self.model.to(self.load_device).current_weight_patches_uuid = self.patches_uuid

    def unload(self):
        while self.backup:
            name, weight = self.backup.popitem()
            self.model.get_submodule(name).weight = weight
        for layer in self.model.to("cpu").modules():
            if hasattr(layer, "comfy_patched_weights"):
                del layer.comfy_patched_weights
        self.model.model_lowvram, self.model.current_weight_patches_uuid = False, None

    def partially_unload(self):
        for layer in self.model.modules():
            if hasattr(layer, "comfy_cast_weights") and layer.comfy_patched_weights:
                layer.to("cpu").comfy_patched_weights = False
        self.model.model_lowvram = True

    def set_attachments(self, key, value):
        self.attachments[key] = value

    def get_attachment(self, key):
        return self.attachments.get(key)

    def add_wrapper_with_key(self, kind, key, function):
        self.wrappers.setdefault(kind, {})[key] = function

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def add_callback_with_key(self, kind, key, function):
        self.callbacks.setdefault(kind, {})[key] = function

    def remove_callbacks_with_key(self, kind, key):
        self.callbacks.get(kind, {}).pop(key, None)


def sample(patcher, x, prompt, steps, control_net=None, names=None):
    patcher.load()
    model, sigmas, names = patcher.model, torch.linspace(1, 0.1, steps, device=x.device), names or [uuid.uuid4()]
    model.current_patcher, schedule = patcher, F.pad(sigmas, (0, 1))
    for callback in patcher.callbacks.get("on_pre_run", {}).values():
        callback(patcher)
    try:
        context = model.extra_conds(cross_attn=prompt)
        for sigma in sigmas:
            t = sigma.repeat(len(x))
            options = {"wrappers": patcher.wrappers, "uuids": names, "cond_or_uncond": [0], "sigmas": t}
            options |= {"sample_sigmas": schedule, **patcher.options}
            control = control_net and control_net.get_control(x)
            x = x - model.apply_model(x, t, context=context, control=control, transformer_options=options)
        return x
    finally:
        model.current_patcher = None
        for callback in patcher.callbacks.get("on_cleanup", {}).values():
            callback(patcher)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        return self.decoder(z)


class VAE:
    latent_dim, latent_channels, vae_dtype = 2, 4, torch.float32

    def __init__(self):
        self.first_stage_model = Autoencoder()
        self.patcher = ModelPatcher(self.first_stage_model)

    def throw_exception_if_invalid(self):
        pass

    def encode(self, pixels):
        self.patcher.load()
        return self.first_stage_model.encode(pixels)

    def decode(self, samples):
        self.patcher.load()
        return self.first_stage_model.decode(samples)


class Hinter(nn.Linear):
    def forward(self, x):
        return {"middle": [super().forward(x)]}


class ControlNet:
    model_sampling_current = None

    def __init__(self, patcher=None):
        self.control_model_wrapped = patcher or ModelPatcher(Hinter(WIDTH, WIDTH))
        self.control_model = self.control_model_wrapped.model

    def copy(self):
        return ControlNet(self.control_model_wrapped)

    def get_control(self, x):
        return self.control_model(x=x)
