"""Buffers that are views of a mapped checkpoint are watched without being read at every call."""

import sys

import pytest
import torch

from stepfold.base.tensors import is_copy_on_write
from stepfold.weights.dense import Weights


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not list a process's mappings")
def test_a_view_leaves_the_file_only_if_nobody_holds_its_base(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(16))
    held = torch.from_file(str(tmp_path / "weights"), size=4)
    views = [torch.from_file(str(tmp_path / "weights"), size=4).view(2, 2), held.view(2, 2)]
    weights = Weights(views)
    assert list(map(is_copy_on_write, views)) == [True, False]
    for tensor in (views[0].data, held):
        assert weights.unchanged()
        tensor.add_(1)
        assert not weights.unchanged()
    assert views[1].sum() == 4
