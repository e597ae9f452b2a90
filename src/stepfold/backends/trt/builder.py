"""Build a TensorRT plan from an ONNX file."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from stepfold.backends.trt.bindings import TensorrtError, library
from stepfold.base import machine
from stepfold.base.options import Runtime
from stepfold.base.tensors import text_digest

Ranges = Mapping[str, tuple[tuple[int, ...], ...]]  # the least, usual and largest shape of each dynamic input


def build_plan(
    path: Path, ranges: Ranges, refittable: Collection[str], device: torch.device, runtime: Runtime
) -> bytes:
    """Build a strongly typed plan, so that precision is the graph's. Weights named `refittable` are left out of it."""
    found = library()
    trt, ensure = found.trt, found.ensure
    found.load_plugins(runtime.plugins)
    builder = ensure(trt.Builder(found.logger), "create a builder")
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)  # The value differs between versions.
    network = ensure(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, found.logger)
    if not parser.parse_from_file(str(path)):
        causes = "; ".join(str(parser.get_error(i)) for i in range(min(3, parser.num_errors)))
        raise TensorrtError(f"{found.version} could not parse the graph: {causes}")

    config = ensure(builder.create_builder_config(), "create a configuration")
    if not machine.tf32_products():
        config.clear_flag(trt.BuilderFlag.TF32)
    # By default TensorRT-RTX builds for Ampere and later.
    if (
        hasattr(trt, "ComputeCapability")
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) == (7, 5)
    ):
        config.num_compute_capabilities = 1
        ensure(config.set_compute_capability(trt.ComputeCapability.SM75, 0), "build for this card")
    if runtime.workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, runtime.workspace_bytes)
    if refittable:
        config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
        config.set_flag(trt.BuilderFlag.STRIP_PLAN)
        for name in refittable:
            ensure(network.mark_weights_refittable(name), f"make {name} refittable")
    if ranges:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            profile.set_shape(name, *shapes)
        ensure(config.add_optimization_profile(profile) >= 0, "accept the range of shapes")

    key = text_digest("timing", found.version, machine.describe(device))
    timings = config.create_timing_cache(runtime.store.get(key) or b"")
    # A cache from another setup is refused, and TensorRT-RTX times nothing. Either way the build goes on without.
    attached = timings is not None and config.set_timing_cache(timings, False)
    plan = bytes(ensure(builder.build_serialized_network(network, config), "build the plan"))
    if attached and (content := timings.serialize()) is not None:
        runtime.store.put(key, bytes(content))
    return plan
