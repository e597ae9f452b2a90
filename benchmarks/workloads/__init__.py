"""The workloads, by their names on the command line."""

from benchmarks.workloads.anima import Anima
from benchmarks.workloads.base import Workload
from benchmarks.workloads.ddpm import Ddpm
from benchmarks.workloads.deep import Ltx, Qwen, ZImage
from benchmarks.workloads.dit import Dit
from benchmarks.workloads.flux import Flux
from benchmarks.workloads.frame import Frame
from benchmarks.workloads.hunyuan import Hunyuan
from benchmarks.workloads.lerobot import DiffusionPolicy, Groot, Pi05, SmolVla
from benchmarks.workloads.nitrogen import NitroGen
from benchmarks.workloads.packed import FluxFp8, FluxQ4, FluxQ8
from benchmarks.workloads.sd3 import Sd3
from benchmarks.workloads.sd15 import Sd15
from benchmarks.workloads.sdxl import Sdxl
from benchmarks.workloads.streamed import DeepFlux, OffloadedFlux, PackedDeepFlux, StreamedFlux, StreamedQwen
from benchmarks.workloads.vae import HunyuanVae, Vae
from benchmarks.workloads.wan import Wan, WanVae

WORKLOADS: dict[str, type[Workload]] = {
    kind.name: kind
    for kind in (
        *(Ddpm, Dit, Frame, NitroGen, Vae, Sd15, Sdxl, Sd3, Hunyuan, Anima),
        *(Flux, FluxQ8, FluxQ4, FluxFp8, Wan, WanVae, HunyuanVae, Qwen, ZImage, Ltx),
        *(DeepFlux, OffloadedFlux, PackedDeepFlux, StreamedFlux, StreamedQwen),
        *(DiffusionPolicy, SmolVla, Pi05, Groot),
    )
}

__all__ = ["WORKLOADS", "Workload"]
