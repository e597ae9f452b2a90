"""Join a Ray cluster, or start one that stays on this machine."""

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

from stepfold.errors import StepfoldError, UsageError, require, summarise

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_CLIENT_PORT = 10001
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[ModuleType]:
    """Yield `ray`, connected. With no address, look where Ray itself would, and start one if there is none."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    address = address or os.environ.get("RAY_ADDRESS") or _started_here() or "local"
    with contextlib.ExitStack() as stack:
        try:
            ray = _start(stack) if address == "local" else _join(address)
        except StepfoldError:
            raise
        except Exception as error:  # Ray's own errors, gRPC's and the system's
            raise StepfoldError(f"cannot use Ray at {address} ({summarise(error)}); check `ray status`") from error
        stack.callback(ray.shutdown)
        yield ray


def _started_here() -> str | None:
    """Return the address that `ray start` left on this machine."""
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return Path(root, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None


def _join(address: str) -> ModuleType:
    if address != "auto":  # Ray would try for minutes.
        try:
            url = urlsplit(address if "://" in address else f"//{address}")
            port = url.port or (_CLIENT_PORT if url.scheme else None)
            if not url.hostname or not port:
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((url.hostname, port), _PATIENCE_SECONDS).close()
        except (OSError, ValueError) as error:
            remedy = "check the address, or use this machine with --ray-address local"
            raise UsageError(f"no Ray cluster answers at {address} ({error}); {remedy}") from error
    ray = require("ray")
    ray.init(address, **_QUIET)
    return ray


def _start(stack: contextlib.ExitStack) -> ModuleType:
    """Start a Ray that takes a token, and neither listens nor calls beyond this machine."""
    stack.enter_context(
        _environment(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On every system, this chooses loopback. It is read on import.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
    )
    ray = require("ray")
    # Even with its statistics and dashboard off, Ray asks the metadata addresses of three clouds where it is, unless
    # its home folder describes the cluster. So it gets a home of its own, and its workers get the user's back.
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="stepfold-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    names = ("HOME", "USERPROFILE")
    workers = {"env_vars": dict.fromkeys(names, str(Path.home()))}
    with _environment(**dict.fromkeys(names, home), PYTHONUSERBASE=site.getuserbase()):
        ray.init("local", include_dashboard=False, runtime_env=workers, **_QUIET)
    return ray


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)
