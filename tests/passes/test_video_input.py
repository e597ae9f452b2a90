"""A GPU's 3-D convolutions get channels-last operands. The pass uses only ATen, so it runs on the CPU too."""

import pytest
import torch
from causal import PADDINGS
from formulas import Formula, rewrite
from torch.nn import functional as F

from stepfold.backends import aten as backend
from stepfold.graph import aten
from stepfold.passes.device import channels_last


@pytest.mark.parametrize("padding", [0, (1, 0, 0), 1])
@pytest.mark.parametrize("name", PADDINGS)
def test_the_input_is_copied_once(name, padding, monkeypatch):
    targets, layouts = [], []

    def convolve(x, weight, *rest):
        layouts.extend(item.is_contiguous(memory_format=torch.channels_last_3d) for item in (x, weight))
        return aten.conv3d.default(x, weight, *rest)

    def lower(graph, device, rewrites):
        rewrites.apply("convolution", channels_last, graph)
        targets.extend(node.target for node in graph.nodes)
        graph.find_nodes(op="call_function", target=aten.conv3d.default)[0].target = convolve

    monkeypatch.setattr(backend, "lower", lower)
    module = Formula(lambda x, w, bias: F.conv3d(PADDINGS[name](x), w, bias, padding=padding), (5, 4, 3, 3, 3), (5,))
    assert rewrite(module, torch.randn(2, 4, 3, 5, 6))["convolution"] == 1 and all(layouts) and layouts
    copies = {aten.cat.default, aten.constant_pad_nd.default, aten.replication_pad3d.default, aten.repeat.default}
    assert padding or name == "interpolate" or copies.isdisjoint(targets)
