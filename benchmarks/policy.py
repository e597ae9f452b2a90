"""A vision-to-action flow-matching policy with the shape and the habits of NitroGen.

The sampling loop is wasteful on purpose, in the ways that research code is: it rebuilds and re-encodes an
unchanged context at every step, synchronises with the host between stages, and gathers weight matrices by index.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SiglipVisionConfig, SiglipVisionModel

TIME_BUCKETS = 1000
TIME_FEATURES = 256


def sinusoids(time: Tensor, width: int) -> Tensor:
    """Embed (batch,) times as (batch, width) in fp32."""
    frequencies = torch.exp(torch.arange(width // 2, device=time.device) * (-2 * math.log(10_000) / width))
    angles = time.float()[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        projections = self.query(x), self.key(source), self.value(source)
        q, k, v = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in projections)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class AdaptiveNorm(nn.Module):
    """Layer norm whose scale and shift come from the time embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.modulation(F.silu(time))[:, None].chunk(2, dim=-1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


class Block(nn.Module):
    """A pre-norm transformer block, which attends to `context` if given one and to itself otherwise."""

    def __init__(self, width: int, heads: int, *, adaptive: bool) -> None:
        super().__init__()
        self.attention_norm = AdaptiveNorm(width) if adaptive else nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, time: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        normed = self.attention_norm(x) if time is None else self.attention_norm(x, time)
        x = x + self.attention(normed, normed if context is None else context)
        return x + self.feed_forward(x)


class DiT(nn.Module):
    """Even layers attend to the context, odd layers to the action tokens."""

    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.time_embedding = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, heads, adaptive=True) for _ in range(layers))
        self.norm = AdaptiveNorm(width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, context: Tensor, timestep: Tensor) -> Tensor:
        time = self.time_embedding(sinusoids(timestep, TIME_FEATURES).to(tokens.dtype))
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, time, None if index % 2 else context)
        return self.out(self.norm(tokens, time))


class EmbodimentLinear(nn.Module):
    """One affine map for each embodiment, gathered on every call."""

    def __init__(self, embodiments: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(embodiments, inputs, outputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(0.02 * torch.randn(embodiments, 1, outputs))

    def forward(self, x: Tensor, embodiment: Tensor) -> Tensor:
        return x @ self.weight[embodiment] + self.bias[embodiment]


class ActionEncoder(nn.Module):
    def __init__(self, embodiments: int, action_dim: int, width: int) -> None:
        super().__init__()
        self.lift = EmbodimentLinear(embodiments, action_dim, width)
        self.mix = EmbodimentLinear(embodiments, 2 * width, width)
        self.out = EmbodimentLinear(embodiments, width, width)

    def forward(self, actions: Tensor, timestep: Tensor, embodiment: Tensor) -> Tensor:
        x = self.lift(actions, embodiment)
        time = sinusoids(timestep, x.shape[-1]).to(x.dtype)[:, None].expand_as(x)
        return self.out(F.silu(self.mix(torch.cat([x, time], dim=-1), embodiment)), embodiment)


class ActionDecoder(nn.Module):
    def __init__(self, embodiments: int, action_dim: int, width: int) -> None:
        super().__init__()
        self.hidden = EmbodimentLinear(embodiments, width, width)
        self.out = EmbodimentLinear(embodiments, width, action_dim)

    def forward(self, tokens: Tensor, embodiment: Tensor) -> Tensor:
        return self.out(F.relu(self.hidden(tokens, embodiment)), embodiment)


class Policy(nn.Module):
    """The defaults are NitroGen's sizes."""

    def __init__(
        self,
        *,
        width: int = 1024,
        heads: int = 16,
        image_size: int = 256,
        patch_size: int = 16,
        vision_layers: int = 24,
        context_layers: int = 4,
        dit_layers: int = 8,
        horizon: int = 18,
        action_dim: int = 25,
        embodiments: int = 4,
    ) -> None:
        super().__init__()
        self.image_size, self.embodiments, self.action_shape = image_size, embodiments, (horizon, action_dim)
        tower = SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=vision_layers,
            num_attention_heads=heads,
            image_size=image_size,
            patch_size=patch_size,
        )
        self.vision = SiglipVisionModel(tower)
        self.context = nn.Sequential(*(Block(width, heads, adaptive=False) for _ in range(context_layers)))
        self.action_encoder = ActionEncoder(embodiments, action_dim, width)
        self.positions = nn.Parameter(0.02 * torch.randn(horizon, width))
        self.dit = DiT(width, heads, dit_layers)
        self.action_decoder = ActionDecoder(embodiments, action_dim, width)

    @torch.inference_mode()
    def get_action(
        self, frame: Tensor, embodiment: Tensor, *, steps: int = 16, generator: torch.Generator | None = None
    ) -> Tensor:
        """Map (batch, 3, size, size) frames and (batch,) embodiment ids to (batch, horizon, action_dim) actions."""
        actions = torch.randn(len(frame), *self.action_shape, generator=generator).to(frame)
        features = self.vision(frame).last_hidden_state
        visible = torch.ones(features.shape[:2], dtype=torch.bool, device=frame.device)
        for step in range(steps):
            timestep = torch.full((len(frame),), step * TIME_BUCKETS // steps, device=frame.device)
            tokens = self.action_encoder(actions, timestep, embodiment) + self.positions
            context = self.context(_place_features(features, visible))
            velocity = self.action_decoder(self.dit(tokens, context, timestep), embodiment)
            actions = actions + velocity / steps
        return actions


def _place_features(features: Tensor, visible: Tensor) -> Tensor:
    """Copy the visible features into a new tensor, by way of operations that no graph can hold."""
    context = torch.zeros_like(features)
    if visible.sum().item():
        slots = visible.nonzero(as_tuple=True)
        context[slots] = features[slots]
    return context
