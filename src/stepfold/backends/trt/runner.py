"""Run a TensorRT plan on torch tensors, in turn with the other engines on its lane."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepfold.backends.ports import Port
from stepfold.backends.trt.bindings import TensorrtError, library
from stepfold.base import lane as lanes
from stepfold.base import machine
from stepfold.base.options import Runtime
from stepfold.base.tensors import address, text_digest
from stepfold.errors import UsageError

_ALIGNMENT = 256


class TrtRunner:
    """`weights` are refitted into a plan that was built without them."""

    def __init__(self, plan: bytes, device: torch.device, runtime: Runtime, weights: Mapping[str, Tensor]) -> None:
        self._library = found = library()
        self._device = lanes.require_gpu(device, "a TensorRT plan")
        self._lane, self._store, self.provider = runtime.lanes[self._device], runtime.store, found.version
        found.load_plugins(runtime.plugins)
        trt = found.trt
        with self._lane.turn():
            self._runtime = trt.Runtime(found.logger)  # It must outlive the engine.
            action = "load the plan, which may be damaged, or built for another TensorRT version or another GPU"
            self._engine = engine = found.ensure(self._runtime.deserialize_cuda_engine(plan), action)
            if weights:
                self._refit(weights)
            self._context = found.ensure(self._create_context(), "create an execution context")
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        given = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._hosted = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        self._profiles = [
            {name: [tuple(shape) for shape in engine.get_tensor_profile_shape(name, i)] for name in given}
            for i in range(engine.num_optimization_profiles)
        ]
        self.inputs = [self._port(name) for name in given]
        self.outputs = [self._port(name) for name in names if name not in given]
        self._profile = 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._allocators: dict[str, Any] = {}

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        ensure, context = self._library.ensure, self._context
        # Copies are queued on the caller's stream, so they come before the lane's turn.
        tensors = {port.name: self._placed(port, feeds[port.name]) for port in self.inputs}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        with self._lane.turn():
            stream = self._lane.stream.cuda_stream
            if shapes != self._shapes:
                self._shapes, profile = {}, self._profile_for(shapes)
                if profile != self._profile:
                    ensure(context.set_optimization_profile_async(profile, stream), "switch profile")
                    self._profile = profile
                for name, shape in shapes.items():
                    ensure(context.set_input_shape(name, shape), f"take the shape {shape} for `{name}`")
                self._shapes = shapes
            for name, tensor in tensors.items():
                ensure(context.set_tensor_address(name, address(tensor)), f"bind `{name}`")
            ensure(not context.infer_shapes(), "work out the shapes of the results")
            outputs = [self._bind_output(port) for port in self.outputs]
            # The engine's own figure is for the largest shapes in its profiles. Some engines need none.
            needed = context.update_device_memory_size_for_shapes() or self._engine.device_memory_size_v2
            scratch = self._lane.scratch(needed + _ALIGNMENT)
            start = -address(scratch) % _ALIGNMENT
            context.set_device_memory(address(scratch) + start, scratch.nbytes - start)
            ensure(context.execute_async_v3(stream), "run the plan")
            if self._hosted:  # No stream protects host memory.
                self._lane.stream.synchronize()
            pairs = zip(self.outputs, outputs, strict=True)
            results = [self._allocators[port.name].take() if tensor is None else tensor for port, tensor in pairs]
            self._save_kernels()
        return results

    def _create_context(self) -> Any:
        trt, engine = self._library.trt, self._engine
        shared_scratch = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels, self._kernel_shapes = None, set[object]()
        if not hasattr(trt, "IRuntimeCache"):
            return engine.create_execution_context(shared_scratch)
        # TensorRT-RTX compiles its kernels on the user's GPU, and they are worth keeping.
        self._config = config = self._library.ensure(engine.create_runtime_config(), "configure the runtime")
        config.set_execution_context_allocation_strategy(shared_scratch)
        self._kernels = self._library.ensure(config.create_runtime_cache(), "create a kernel cache")
        self._kernel_key = text_digest("kernels", self._library.version, machine.describe(self._device))
        if content := self._store.get(self._kernel_key):
            self._kernels.deserialize(content)  # If it is refused, the cache starts empty.
        self._library.ensure(config.set_runtime_cache(self._kernels), "attach the kernel cache")
        return engine.create_execution_context(config)

    def _save_kernels(self) -> None:
        if self._kernels is not None and (shapes := tuple(self._shapes.values())) not in self._kernel_shapes:
            self._kernel_shapes.add(shapes)
            self._store.put(
                self._kernel_key, bytes(self._library.ensure(self._kernels.serialize(), "save its kernels"))
            )

    def _refit(self, weights: Mapping[str, Tensor]) -> None:
        """Supply every weight, so that nothing of an earlier LoRA can remain. A failure discards the engine."""
        found = self._library
        refitter = found.trt.Refitter(self._engine, found.logger)
        alive = []
        for name in refitter.get_all_weights():
            if name not in weights:
                continue
            prototype, tensor = refitter.get_weights_prototype(name), weights[name]
            if prototype.size != tensor.numel():
                raise TensorrtError(f"the plan wants {prototype.size} values for {name}, not {tensor.numel()}")
            alive.append(tensor.to(self._device, found.dtypes[prototype.dtype]).contiguous())
            values = found.trt.Weights(prototype.dtype, address(alive[-1]), tensor.numel())
            found.ensure(refitter.set_named_weights(name, values, found.trt.TensorLocation.DEVICE), f"take {name}")
        if missing := refitter.get_missing_weights():
            raise TensorrtError(f"the plan needs weights that the model does not have: {', '.join(missing[:3])}")
        # The refitter reads on a stream of its own, and the weights may still be on their way.
        torch.cuda.current_stream(self._device).synchronize()
        found.ensure(refitter.refit_cuda_engine(), "refit the plan")

    def _port(self, name: str) -> Port:
        shape = tuple(None if size < 0 else size for size in self._engine.get_tensor_shape(name))
        batches = [profile[name][2][0] for profile in self._profiles if name in profile and shape]
        dtype = self._library.dtypes[self._engine.get_tensor_dtype(name)]
        return Port(name, dtype, shape, max_batch=max(batches, default=None))

    def _profile_for(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        for index in dict.fromkeys([self._profile, *range(len(self._profiles))]):
            for name, shape in shapes.items():
                least, _, most = self._profiles[index][name]
                if len(shape) != len(least) or not all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True)):
                    break
            else:
                return index
        raise UsageError(f"`{name}` is {shape}, but the plan was built for {least} to {most}; build it for this size")

    def _placed(self, port: Port, tensor: Tensor) -> Tensor:
        """Return the tensor as TensorRT needs it: of the port's type, in its place, dense, aligned and not null."""
        device = torch.device("cpu") if port.name in self._hosted else self._device
        placed = (tensor.device, tensor.dtype) == (device, port.dtype) and tensor.is_contiguous()
        if placed and tensor.numel() and address(tensor) % _ALIGNMENT == 0:
            return tensor
        return aligned_empty(tuple(tensor.shape), port.dtype, device).copy_(tensor, non_blocking=tensor.is_cpu)

    def _bind_output(self, port: Port) -> Tensor | None:
        ensure, shape = self._library.ensure, tuple(self._context.get_tensor_shape(port.name))
        if port.name not in self._allocators and min(shape, default=0) >= 0:
            tensor = aligned_empty(
                shape, port.dtype, torch.device("cpu") if port.name in self._hosted else self._device
            )
            ensure(self._context.set_tensor_address(port.name, address(tensor)), f"bind `{port.name}`")
            return tensor
        if port.name not in self._allocators:  # Its size depends on the data.
            self._allocators[port.name] = _allocator(self._library.trt, port.dtype, self._device)
            ensure(self._context.set_output_allocator(port.name, self._allocators[port.name]), "take an allocator")
        return None


def aligned_empty(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, alignment: int = _ALIGNMENT
) -> Tensor:
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    block = torch.empty(nbytes + alignment, dtype=torch.uint8, device=device)
    start = -address(block) % alignment
    return block[start : start + alignment].view(dtype).as_strided(shape, torch.empty(shape, device="meta").stride())


def _allocator(trt: Any, dtype: torch.dtype, device: torch.device) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            self.block = aligned_empty((-(-size // dtype.itemsize),), dtype, device, max(alignment, _ALIGNMENT))
            return address(self.block)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = torch.Size(shape)

        def take(self) -> Tensor:
            return self.block[: self.shape.numel()].view(self.shape)

    return Allocator()
