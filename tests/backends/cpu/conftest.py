import random
from collections import Counter

import pytest
import torch

from stepfold.backends.cpu.kernels import buffers
from stepfold.backends.cpu.kernels.launch import Kernel
from stepfold.backends.cpu.kernels.winograd import SCHEMES


@pytest.fixture(params=range(12))
def rng(request, monkeypatch):
    """Also divides the work for one to five threads, and fills new memory with NaN, so that reading it shows."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + request.param % 5)
    empty = buffers.empty
    monkeypatch.setattr(buffers, "empty", lambda *args: empty(*args).fill_(torch.nan))
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.fixture
def launches(monkeypatch):
    """Count the launches that finished, by kernel and by method. The runtime would hide one that raised."""
    counts, launch = Counter(), Kernel.__call__

    def counted(kernel, threads, *arguments):
        launch(kernel, threads, *arguments)
        name = kernel._function.__name__.lstrip("_")
        counts[name] += 1
        if name == "convolve":
            scheme = SCHEMES[arguments[29]]
            counts.update(winograd=scheme.tile > 1, upsample=scheme.upsamples)
        elif name == "linear":
            counts.update(strassen=arguments[6])

    monkeypatch.setattr(Kernel, "__call__", counted)
    return counts
