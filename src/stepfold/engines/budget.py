"""How much memory a plan's engines and kept results may take."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stepfold.base import machine
from stepfold.passes.split import Part


@dataclass(frozen=True)
class Budget:
    device: torch.device
    memory: str  # the option
    room: int  # half of what is free
    in_loop: bool
    merges: bool = False  # The plan has merged a LoRA, and needs room for those weights too.
    frugal: bool = False  # Whoever packs or streams weights is short of memory.

    def for_rewrites(self, weight_bytes: int) -> int:
        """A merged LoRA pays wherever it is, so only `low` holds it back."""
        share = machine.SHARES["low" if self._for_copies == "low" else "high"]
        return min(self.room, int(share * weight_bytes) + self._floor)

    def for_results(self, weight_bytes: int, name: str) -> int:
        """Return what the part with this name may keep. A prompt's keys spare a frugal plan many bytes at each step."""
        if self.frugal and self.memory == "default":
            wanted = max(machine.KEPT_BYTES["low"], weight_bytes // 10)
            return min(self.room // 4, wanted, wanted if name == "conditioning" else machine.KEPT_BYTES["default"])
        return min(self.room // 4, max(machine.KEPT_BYTES[self.memory], int(0.1 * self._share(weight_bytes))))

    def for_part(self, part: Part, parts: Sequence[Part]) -> int:
        in_bodies = sum(item.weight_bytes for item in parts if item.name == "body") if part.name == "step" else 0
        own = max(0, part.weight_bytes - in_bodies)
        floor = self._floor // (1 if part.name in ("step", "body") else 4)
        if part.name == "stretch":
            floor = self._floor * own // max(1, sum(item.weight_bytes for item in parts if item.name == "stretch"))
        wanted = max(self._share(own), floor)
        # What a body could not keep, such as autocast's copies, it would make again at every step.
        merges = self.merges and self._for_copies == "default" and self.device.type == "cpu"
        if merges or (part.name == "body" and self._for_copies != "low"):
            wanted += part.folded_bytes
        room = self.room * (part.weight_bytes + 1) // sum(item.weight_bytes + 1 for item in parts)
        return min(max(wanted, int(1.05 * part.narrow_bytes)), room)

    def for_stage(self, parts: Sequence[Part], copies: bool) -> int:
        """`copies` says that the backend keeps its own copy of the weights."""
        budgets = sum(self.for_part(part, parts) for part in parts)
        return max(budgets, sum(part.weight_bytes for part in parts)) if copies else budgets

    def allows_copy(self, part: Part, parts: Sequence[Part], nbytes: int) -> bool:
        plain = self.memory != "low" and nbytes <= 1.05 * part.weight_bytes and 1.1 * nbytes <= self.room
        return plain or nbytes <= self.for_part(part, parts)

    @property
    def _for_copies(self) -> str:
        return "low" if self.frugal and self.memory == "default" else self.memory

    @property
    def _floor(self) -> int:
        floor = machine.FLOORS[self._for_copies if self.device.type == "cpu" else "low"]
        lessened = self._for_copies == "default" and self.device.type == "cpu" and not self.in_loop
        return int(floor * machine.FLOOR_SHARE_OUT_OF_LOOPS) if lessened else floor

    def _share(self, weight_bytes: int) -> int:
        wanted = machine.SHARES[self._for_copies] * weight_bytes
        if self.device.type == "cpu":
            return int(wanted)
        usual = machine.GPU_SHARE * weight_bytes
        return int(min(wanted, max(usual, min(2 * usual, machine.GPU_LOOP_BYTES) if self.in_loop else 0)))
