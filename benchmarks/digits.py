"""A small conditional diffusion transformer, and its training on the digits that scikit-learn ships.

The digits are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import sys
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZE, CLASSES = 16, 10
GUIDANCE = 2.0
_TOKENS, _TIME_SCALE = 4, 1000
_UPDATES, _BATCH, _RATE, _DROPPED = 1400, 48, 1e-3, 0.15


class Digits(nn.Module):
    """PixArt's transformer as a rectified flow. A digit's class is its prompt, and one more class is the empty one."""

    def __init__(self, heads: int = 3, layers: int = 6) -> None:
        super().__init__()
        self.scheduler: Any = None  # a diffusers solver, to take the place of Euler's steps
        self.prompts = nn.Embedding(CLASSES + 1, _TOKENS * 64 * heads)
        self.transformer = diffusers.PixArtTransformer2DModel(
            num_attention_heads=heads,
            attention_head_dim=64,
            num_layers=layers,
            in_channels=1,
            out_channels=1,
            sample_size=SIZE,
            cross_attention_dim=64 * heads,
            use_additional_conditions=False,
        )

    def velocity(self, x: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        prompts = self.prompts(labels).unflatten(1, (_TOKENS, -1))
        return self.transformer(x, prompts, _TIME_SCALE * time, return_dict=False)[0]

    def sample(self, noise: Tensor, labels: Tensor, steps: int) -> Tensor:
        """Take guided steps from (batch, 1, SIZE, SIZE) noise to pictures in [0, 1]."""
        x, labels = noise, torch.cat([torch.full_like(labels, CLASSES), labels])
        if solver := self.scheduler:
            solver.set_timesteps(steps)
        for step in range(steps):
            time = torch.full(labels.shape, float(solver.sigmas[step]) if solver else 1 - step / steps, device=x.device)
            empty, prompted = self.velocity(torch.cat([x, x]), time, labels).chunk(2)
            velocity = torch.lerp(empty, prompted, GUIDANCE)
            x = solver.step(velocity, solver.timesteps[step], x).prev_sample if solver else x - velocity / steps
        return (x / 2 + 0.5).clamp(0, 1)


@torch.enable_grad()
def train(model: Digits, device: torch.device) -> None:
    """Fit the model to the digits, enlarged to SIZE and turned, scaled and moved a little at random."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32, device=device)[:, None] / 16
    classes = torch.tensor(data.target, device=device)
    optimiser = torch.optim.AdamW(model.to(device).train().parameters(), _RATE, betas=(0.9, 0.99), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, _UPDATES, pct_start=0.05, cycle_momentum=False)
    for update in range(_UPDATES):
        chosen = torch.randint(len(images), (_BATCH,), device=device)
        warps = torch.eye(2, 3, device=device) * 1.1 + 0.07 * torch.randn(_BATCH, 2, 3, device=device)
        grid = F.affine_grid(warps, [_BATCH, 1, SIZE, SIZE], align_corners=False)
        clean = 2 * F.grid_sample(images[chosen], grid, "bicubic", align_corners=False).clamp(0, 1) - 1
        labels = classes[chosen].masked_fill(torch.rand(_BATCH, device=device) < _DROPPED, CLASSES)
        noise, time = torch.randn_like(clean), torch.rand(_BATCH, device=device)
        noisy = torch.lerp(clean, noise, time[:, None, None, None])
        loss = F.mse_loss(model.velocity(noisy, time, labels), noise - clean)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        rates.step()
        if update % 100 == 99:
            print(f"digits: update {update + 1}/{_UPDATES}, loss {loss.item():.3f}", file=sys.stderr, flush=True)
    model.cpu().eval()
