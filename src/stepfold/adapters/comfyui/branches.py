"""Make the accelerated branch of a workflow: a copy of a MODEL, VAE or CONTROL_NET on the same weights."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from stepfold.adapters.comfyui.accelerator import Accelerator, Settings, is_dynamic
from stepfold.adapters.comfyui.files import DECODER, DENOISER, TEXT_ADAPTER
from stepfold.base.overriding import overriding
from stepfold.capture.walk import Wrapper
from stepfold.errors import UsageError

KEY = "stepfold"
_SIGMAS = "sample_sigmas"


def accelerate_model(model: Any, settings: Settings) -> Any:
    clone = model.clone(disable_dynamic=True) if _needs_a_copy(model, settings) else model.clone()
    accelerator = Accelerator.of(clone, settings)
    hooks = _SamplingHooks(accelerator)
    clone.set_attachments(KEY, accelerator)
    clone.remove_wrappers_with_key("apply_model", KEY)
    clone.add_wrapper_with_key("apply_model", KEY, hooks.apply_model)
    for event, callback in (("on_pre_run", hooks.start), ("on_cleanup", hooks.finish)):
        clone.remove_callbacks_with_key(event, KEY)
        clone.add_callback_with_key(event, KEY, callback)
    return clone


def accelerate_vae(vae: Any, settings: Settings) -> Any:
    vae.throw_exception_if_invalid()
    twin = _with_mixin(vae, _Vae)
    if _needs_a_copy(vae.patcher, settings):
        twin.patcher = vae.patcher.clone(disable_dynamic=True)
        # ComfyUI reads the copy as it would one to be streamed, which leaves the weights in the file's type.
        twin.first_stage_model, twin.patcher.size = twin.patcher.model.to(vae.vae_dtype), 0
    twin.stepfold = Accelerator.of(twin.patcher, settings)
    return twin


def accelerate_controlnet(control_net: Any, settings: Settings) -> Any:
    if getattr(control_net, "control_model_wrapped", None) is None:
        raise UsageError(
            f"a {type(control_net).__name__} has no network that stays loaded; connect it without this node"
        )
    twin = _with_mixin(control_net, _ControlNet)
    twin.stepfold = Accelerator.of(twin.control_model_wrapped, settings)
    return twin


def accelerator_of(branch: Any) -> Accelerator | None:
    return branch.get_attachment(KEY) if hasattr(branch, "get_attachment") else getattr(branch, KEY, None)


class _SamplingHooks(Wrapper):
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._stack = accelerator, contextlib.ExitStack()

    def wrapped(self) -> None:
        """The hooks are among a network's options, but run outside it."""

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        if model.current_patcher is None:  # Outside a sampler, nothing says how the weights are held.
            return executor(*args, **kwargs)
        network, schedule = model.diffusion_model, _schedule(model.model_sampling, *args, *kwargs.values())
        with self._accelerator.serving(DENOISER, network, _inner_method(network), model.current_patcher, schedule):
            return executor(*args, **kwargs)

    def start(self, patcher: Any) -> None:
        """Anima's text adapter runs before the loop, as the conditioning is prepared."""
        adapter = getattr(patcher.model.diffusion_model, "llm_adapter", None)
        if adapter is None:
            return
        original = patcher.model.extra_conds

        def extra_conds(**kwargs: Any) -> Any:
            with self._accelerator.serving(TEXT_ADAPTER, adapter, "forward", patcher):
                return original(**kwargs)

        self._stack.enter_context(overriding(patcher.model, "extra_conds", extra_conds))

    def finish(self, patcher: Any) -> None:
        self._stack.close()


def _schedule(sampling: Any, *arguments: Any) -> Callable[[], object] | None:
    """Return a function that gives the request's timesteps as a network gets them. The last sigma gets no call."""
    sigmas = next((item[_SIGMAS] for item in arguments if isinstance(item, dict) and _SIGMAS in item), None)
    return (lambda: sampling.timestep(sigmas[:-1]).float()) if isinstance(sigmas, Tensor) else None


def _inner_method(network: nn.Module) -> str:
    """Name the method inside the network's own wrappers, so that those still run at every step."""
    kind = type(network)
    untouched = getattr(network.forward, "__func__", None) is kind.forward
    return "_forward" if untouched and _runs_wrappers(kind) else "forward"  # type: ignore[arg-type]


@cache
def _runs_wrappers(kind: type) -> bool:
    codes = [getattr(vars(base).get("forward"), "__code__", None) for base in kind.__mro__]
    return any({"WrapperExecutor", "_forward"} <= set(code.co_names) for code in codes if code)


def _coding(name: str, site: str, method: str) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.stepfold.serving(site, self.first_stage_model, method, self.patcher):
            return getattr(super(_Vae, self), name)(*args, **kwargs)

    return call


class _Vae:
    decode, decode_tiled = (_coding(name, DECODER, "decode") for name in ("decode", "decode_tiled"))
    encode, encode_tiled = (_coding(name, "vae_encode", "encode") for name in ("encode", "encode_tiled"))


class _ControlNet:
    def get_control(self: Any, *args: Any, **kwargs: Any) -> Any:
        # This also runs the ControlNets before it in the chain, which may share its network.
        schedule = _schedule(self.model_sampling_current, *args, *kwargs.values())
        served = _Served(self.stepfold, self.control_model, self.control_model_wrapped, schedule)
        with overriding(self, "control_model", served):
            return super().get_control(*args, **kwargs)  # type: ignore[misc]

    def copy(self: Any) -> Any:
        twin = _with_mixin(super().copy(), _ControlNet)  # type: ignore[misc]
        twin.stepfold = self.stepfold
        return twin


@dataclass
class _Served:
    _accelerator: Accelerator
    _network: nn.Module
    _patcher: Any
    _schedule: Callable[[], object] | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._accelerator.serving("controlnet", self._network, "forward", self._patcher, self._schedule):
            return self._network(*args, **kwargs)


def _with_mixin(original: Any, mixin: type) -> Any:
    twin = copy.copy(original)
    if not isinstance(twin, mixin):
        twin.__class__ = type(type(twin).__name__, (mixin, type(twin)), {})
    return twin


def _needs_a_copy(patcher: Any, settings: Settings) -> bool:
    """Exported files hold their weights, so for them a streamed model is read again, if ComfyUI knows from where."""
    return settings.uses_files and is_dynamic(patcher) and patcher.cached_patcher_init is not None
