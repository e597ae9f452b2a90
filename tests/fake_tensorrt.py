"""A strict stand-in for TensorRT. It computes with ONNX Runtime, but only through the addresses that it is given.

It enforces the order of calls, alignment, lifetimes, profile bounds and the rules of refitting. As in the real library,
most failures are a False or a None and a line in the log.
"""

import ctypes
import enum
import json
import weakref

import numpy as np
import onnx
import onnxruntime
from fake_cuda import Stream

__version__ = "11.0-stand-in"

DataType = enum.Enum("DataType", "FLOAT HALF BF16 FP8 BOOL INT8 UINT8 INT32 INT64")
BuilderFlag = enum.Enum("BuilderFlag", "TF32 REFIT_INDIVIDUAL STRIP_PLAN")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 3})

_NAMES = {"FLOAT": "float32", "HALF": "float16", "BOOL": "bool", "UINT8": "uint8", "INT32": "int32", "INT64": "int64"}
_NUMPY = {DataType[name]: np.dtype(dtype) for name, dtype in _NAMES.items()}
_storages = {}
_events = []


def _track(tensor, address):
    """Note whose memory an address is, without keeping it alive."""
    _storages[address] = weakref.ref(tensor.untyped_storage())
    return address


def _array(address, shape, dtype, alignment=256):
    nbytes, storage = int(np.prod(shape)) * dtype.itemsize, _storages[address]()
    assert address and address % alignment == 0, "misaligned"
    assert storage is not None, "freed before the stream had finished with it"
    assert address + nbytes <= storage.data_ptr() + storage.nbytes(), "too small"
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)


def _dtype(number):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
    return next(key for key, value in _NUMPY.items() if value == (np.float32 if dtype == np.float64 else dtype))


def init_libnvinfer_plugins(logger, namespace):
    return True


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING")


class IOutputAllocator:
    def __init__(self):
        self._constructed = True


class Weights:
    def __init__(self, type, ptr, count):
        self.dtype, self._address, self.size = type, ptr, count


class INetworkDefinition:
    def mark_weights_refittable(self, name):
        self._marked.add(name)
        graph = self._model.graph
        folded = any(node.op_type == "BatchNormalization" and name in node.input for node in graph.node)
        return not folded and any(item.name == name for item in graph.initializer)


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        onnx.checker.check_model(model, full_check=True)  # A strongly typed network casts nothing by itself.
        self._network._model, self._network._marked = onnx.load(model), set()
        return True


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        assert all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        vars(self)[input] = [list(min), list(opt), list(max)]


class ITimingCache:
    def serialize(self):
        return self._content + b"."


class IBuilderConfig:
    def __init__(self):
        self._flags, self._profiles = {BuilderFlag.TF32}, []

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        _events.append(("workspace", pool_size))

    def add_optimization_profile(self, profile):
        self._profiles.append(vars(profile))
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        _events.append(("timings", serialized_timing_cache))
        cache = ITimingCache()
        cache._content = serialized_timing_cache
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        return not ignore_mismatch


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        return INetworkDefinition() if flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED else None

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        _events.append(("tf32", BuilderFlag.TF32 in config._flags))
        assert not network._marked or BuilderFlag.REFIT_INDIVIDUAL in config._flags
        model, profiles = network._model, config._profiles or [{}]
        for item in model.graph.input:
            shape = [size.dim_value if size.HasField("dim_value") else -1 for size in item.type.tensor_type.shape.dim]
            for profile in profiles:
                if -1 in shape and item.name not in profile:
                    return self._logger.log(ILogger.Severity.ERROR, f"no profile for {item.name}")
                profile.setdefault(item.name, [shape] * 3)
        for item in model.graph.initializer:
            if item.name in network._marked and BuilderFlag.STRIP_PLAN in config._flags:
                item.ClearField("raw_data")
        header = {"version": __version__, "profiles": profiles, "stripped": sorted(network._marked)}
        _events.append(("build", None))
        return json.dumps(header).encode() + b"\n" + model.SerializeToString()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        header, _, model = serialized_engine.partition(b"\n")
        if __version__.encode() not in header:
            return self._logger.log(ILogger.Severity.ERROR, "Version tag does not match.")
        return ICudaEngine(json.loads(header), onnx.load_from_string(model), weakref.ref(self))


class ICudaEngine:
    def __init__(self, header, model, runtime):
        self._model, self._profiles, self._missing, self._runtime = (
            model,
            header["profiles"],
            set(header["stripped"]),
            runtime,
        )
        self._tensors = {item.name: item.type.tensor_type for item in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.num_optimization_profiles = len(self._tensors), len(self._profiles)
        self.device_memory_size_v2 = 1000 * len(model.graph.node)

    def get_tensor_name(self, index):
        return sorted(self._tensors, key=lambda name: name not in self._profiles[0])[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._profiles[0] else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        return _dtype(self._tensors[name].elem_type)

    def get_tensor_shape(self, name):
        return [size.dim_value if size.HasField("dim_value") else -1 for size in self._tensors[name].shape.dim]

    def get_tensor_profile_shape(self, name, profile_index):
        return self._profiles[profile_index][name]

    def create_execution_context(self, strategy):
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        return None if self._missing else IExecutionContext(self)


class Refitter:
    def __init__(self, engine, logger):
        self._engine, self._given = engine, {}
        self._entries = {item.name: item for item in engine._model.graph.initializer if item.name in engine._missing}

    def get_all_weights(self):
        return list(self._entries)

    def get_weights_prototype(self, weights_name):
        entry = self._entries[weights_name]
        return Weights(_dtype(entry.data_type), 0, int(np.prod(entry.dims)))

    def set_named_weights(self, name, weights, location):
        self._given[name], prototype = weights, self.get_weights_prototype(name)
        return (weights.dtype, weights.size, location) == (prototype.dtype, prototype.size, TensorLocation.DEVICE)

    def get_missing_weights(self):
        return [name for name in self._entries if name not in self._given]

    def refit_cuda_engine(self):
        for name, weights in self._given.items():
            self._entries[name].raw_data = _array(weights._address, [weights.size], _NUMPY[weights.dtype], 1).tobytes()
        self._engine._missing -= self._given.keys()
        _events.append(("copied", sum(len(self._entries[name].raw_data) for name in self._given)))
        return not self._engine._missing


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._profile, self._shapes, self._addresses, self._allocators = engine, 0, {}, {}, {}
        self._session = onnxruntime.InferenceSession(engine._model.SerializeToString())
        self._data_dependent = any(node.op_type == "NonZero" for node in engine._model.graph.node)
        self._scratch = None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = profile_index, {}
        return stream_handle != 0

    def set_input_shape(self, name, shape):
        least, _, most = self._engine._profiles[self._profile][name]
        self._shapes[name] = shape
        return all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory != 0 and memory % 256 == 0

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return output_allocator._constructed

    def set_device_memory(self, memory, size):
        self._scratch = memory, size

    def update_device_memory_size_for_shapes(self):
        assert not self.infer_shapes()
        return self._engine.device_memory_size_v2 // 2

    def infer_shapes(self):
        return [name for name in self._engine._profiles[0] if name not in self._shapes]

    def get_tensor_shape(self, name):
        assert not self.infer_shapes()
        if self._data_dependent:
            return self._engine.get_tensor_shape(name)
        return self._compute({key: np.ones(shape) for key, shape in self._shapes.items()})[name].shape

    def execute_async_v3(self, stream_handle):
        assert self._engine._runtime() is not None, "the runtime must outlive its engines"
        assert self._scratch[0] % 256 == 0 and self._scratch[1] >= self.update_device_memory_size_for_shapes()
        _events.append(("scratch share", self._scratch[1] / self._engine.device_memory_size_v2))
        shapes, addresses, stream = dict(self._shapes), dict(self._addresses), Stream.by_handle[stream_handle]
        dtype = lambda name: _NUMPY[self._engine.get_tensor_dtype(name)]  # noqa: E731
        _events.append(("scratch", self._scratch[0]))

        def work():
            inputs = {name: _array(addresses[name], shape, dtype(name)) for name, shape in shapes.items()}
            for name, value in self._compute(inputs).items():
                if allocator := self._allocators.get(name):
                    addresses[name] = allocator.reallocate_output_async(name, 0, value.nbytes, 512, stream_handle)
                    assert addresses[name] % 512 == 0
                    allocator.notify_shape(name, value.shape)
                _array(addresses[name], value.shape, dtype(name))[...] = value

        stream.enqueue(work)
        if self._allocators:
            stream.synchronize()
        return True

    def _compute(self, inputs):
        types = {name: onnx.helper.tensor_dtype_to_np_dtype(self._engine._tensors[name].elem_type) for name in inputs}
        outputs = self._session.run(None, {name: value.astype(types[name]) for name, value in inputs.items()})
        return dict(zip((item.name for item in self._session.get_outputs()), outputs, strict=True))
