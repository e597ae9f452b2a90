"""Keep bf16 away from the ONNX operators that cannot take it."""

from onnxscript import ir

# From this version on, convolutions and trigonometry are defined for bf16.
BF16_OPSET = 22
# ONNX has no bf16 form of the first two. ONNX Runtime's CUDA provider has no bf16 kernel for the rest.
_WITHOUT_BF16 = frozenset(
    """Einsum Range ArgMax ArgMin BatchNormalization Ceil Clip ConvTranspose CumSum DepthToSpace Elu Equal Floor GRU
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log
    LogSoftmax MaxPool NonZero PRelu Pad Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd Resize Round Selu SpaceToDepth TopK""".split()
)
_NARROW, _WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def widen_bf16(model: ir.Model) -> None:
    """Run each such operator in fp32, between casts. Types must have been inferred."""
    for node in [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if node.op_type in _WITHOUT_BF16]:
        assert node.graph is not None
        for i, value in enumerate(node.inputs):
            if value is not None and value.dtype == _NARROW:
                node.graph.insert_before(node, cast := _cast(value, _WIDE))
                node.replace_input_with(i, cast.outputs[0])
        for value in [value for value in node.outputs if value.dtype == _NARROW]:
            node.graph.insert_after(node, cast := _cast(None, _NARROW))
            value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
            cast.replace_input_with(0, value)
            value.type, cast.outputs[0].shape = ir.TensorType(_WIDE), value.shape


def _cast(value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
    result = ir.Value(type=ir.TensorType(dtype), shape=None if value is None else value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])
