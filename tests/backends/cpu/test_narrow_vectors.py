"""Processors without AVX-512 get other code."""

from pathlib import Path

import pytest
from helpers import python

from stepfold.backends.cpu import kernels

CODE = """
import sys, pytest
from stepfold.backends.cpu.kernels.simd import LANES
print(LANES)
sys.exit(pytest.main(["-q", *{!r}]))
"""


@pytest.mark.skipif(not kernels.supported(), reason="this processor has neither AVX2 nor AVX-512")
def test_kernels_on_narrower_vectors():
    from stepfold.backends.cpu.kernels.simd import LANES

    if LANES == 8:
        pytest.skip("the other tests have run this code")
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+avx,+sse4.2"}
    files = [
        str(Path(__file__).with_name(name)) for name in ("test_kernels.py", "test_video_kernels.py", "test_reader.py")
    ]
    assert python(CODE.format(files), **features).startswith("8")
