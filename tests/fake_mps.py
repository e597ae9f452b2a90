"""Apple's MPS as torch offers it: one can wait for the device or for an event, but not for a stream."""

from types import SimpleNamespace

import torch

DEVICE = torch.device("mps", 0)


class Tensor(torch.Tensor):
    """Claims to be on the device. Whatever is computed from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cpu = DEVICE, False


def install(monkeypatch):
    """Return the list of what the host waits for."""
    waits = []

    def refuse(*args):
        raise RuntimeError("MPS cannot wait for a stream, and has none of CUDA's")

    event = SimpleNamespace(synchronize=lambda: waits.append("event"))
    stream = SimpleNamespace(synchronize=refuse, record_event=lambda: event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: waits.append("device"))
    for name in ("current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    return waits
