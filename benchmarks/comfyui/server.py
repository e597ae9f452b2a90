"""Start the ComfyUI that `COMFYUI` names, with this repository among its custom nodes, and send it workflows."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.comfyui.checkpoints import FILES

_HERE = Path(__file__).resolve().parent
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Workflow(dict[str, Any]):
    def add(self, kind: str, /, **inputs: Any) -> list[Any]:
        """Add a node, and return a link to its first output."""
        self[name := str(len(self))] = {"class_type": kind, "inputs": inputs}
        return [name, 0]

    def models(self, family: str, real: bool = False, weights: str = "float32") -> tuple[list[Any], list[Any]]:
        if family == "flux":
            return self.flux(weights), self.add("RandomVAE", family=family)
        name, _ = self.add("RandomModel", family=family, real=real, weights=weights)
        return [name, 0], [name, 1]

    def flux(self, weights: str) -> list[Any]:
        """`weights` is a kind of file, then perhaps how it is loaded: `partly`, `streamed` or `fast`."""
        kind, _, how = weights.partition(" ")
        if how == "streamed":
            return self.add("LoadStreamed", name=FILES[kind], share=0.6)
        if kind == "gguf":
            model = self.add("UnetLoaderGGUF", unet_name=FILES[kind])
        else:
            dtype = "default" if kind != "fp8" else "fp8_e4m3fn_fast" if how == "fast" else "fp8_e4m3fn"
            model = self.add("UNETLoader", unet_name=FILES[kind], weight_dtype=dtype)
        return self.add("LoadPartly", model=model, share=0.6) if how == "partly" else model

    def accelerated(self, kind: str, link: list[Any], backend: str = "auto") -> list[Any]:
        source = {{"Model": "model", "VAE": "vae", "ControlNet": "control_net"}[kind]: link}
        return self.add(f"StepfoldAccelerate{kind}", **source, backend=backend, memory="default", cuda_graphs=True)

    def prompts(self, family: str, seed: int, tokens: int = 20) -> list[list[Any]]:
        return [self.add("RandomPrompt", family=family, seed=2 * seed + i, tokens=tokens) for i in range(2)]

    def latent(self, width: int, height: int) -> list[Any]:
        return self.add("EmptyLatentImage", width=width, height=height, batch_size=1)

    def sample(self, model: list[Any], prompts: list[list[Any]], latent: list[Any], seed: int, steps: int) -> list[Any]:
        links = {"model": model, "positive": prompts[0], "negative": prompts[1], "latent_image": latent}
        # A random model removes no noise, and from a full start that noise would hide the model's errors.
        settings = {"cfg": 4.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 0.4}
        return self.add("KSampler", seed=seed, steps=steps, **links, **settings)


@dataclass
class Server:
    url: str
    folder: Path
    seconds: float = 0.0  # that the latest workflow took, by ComfyUI's own clock

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            with _DIRECT.open(self.url + path, data) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from error

    def run(self, workflow: Workflow) -> dict[str, Any]:
        """Return the outputs by node, or raise the error that stopped the workflow."""
        name = self.request("/prompt", {"prompt": workflow})["prompt_id"]
        pause = 0.05
        while not (history := self.request(f"/history/{name}")):
            time.sleep(pause := min(1.0, 1.5 * pause))  # Each question takes time from the work.
        events = dict(history[name]["status"]["messages"])
        if error := events.get("execution_error"):
            raise RuntimeError(error["exception_message"] + "".join(error["traceback"][-6:]))
        self.seconds = (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1e3
        return dict(history[name]["outputs"])


@contextlib.contextmanager
def serve(folder: Path, *arguments: str) -> Iterator[Server]:
    """Keep all of ComfyUI's data in `folder`.

    `COMFYUI_PYTHON` names its interpreter, if that is not this one, and `COMFYUI_GGUF` a checkout of ComfyUI-GGUF.
    """
    nodes = folder / "custom_nodes"
    nodes.mkdir(parents=True)
    (nodes / "stepfold").symlink_to(_HERE.parents[1])
    for name in ("random_nodes.py", "pretend_gpu.py"):
        shutil.copy(_HERE / name, nodes)
    if "COMFYUI_GGUF" in os.environ:
        (nodes / "ComfyUI-GGUF").symlink_to(os.environ["COMFYUI_GGUF"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ.get("COMFYUI_PYTHON", sys.executable), "main.py", "--cpu", "--disable-api-nodes"]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(folder)]
    command += ["--database-url", "sqlite:///:memory:", *arguments]
    server, log = Server(f"http://127.0.0.1:{port}", folder), folder / "log.txt"
    with log.open("w") as sink, subprocess.Popen(command, cwd=os.environ["COMFYUI"], stdout=sink, stderr=sink) as child:
        try:
            while not _answers(server):
                if child.poll() is not None:
                    raise RuntimeError(f"ComfyUI did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.2)
            yield server
        finally:
            child.kill()


def _answers(server: Server) -> bool:
    try:
        return bool(server.request("/system_stats"))
    except OSError:
        return False
