"""A tiny policy with NitroGen's names, inputs and habits, and inputs for either."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

IMAGE, ACTION, SEPARATOR, GAME = 1, 4, 5, 6
WIDTH, PATCHES, SIZE, HORIZON = 16, 4, 32, 18


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, source):
        return x + F.scaled_dot_product_attention(self.query(x), self.key(source), self.value(source))


class PerEmbodiment(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.W = nn.Parameter(torch.randn(2, inputs, outputs) / inputs**0.5)

    def forward(self, x, ids):
        return torch.bmm(x, self.W[ids]).float()


class NitroGen(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(action_horizon=HORIZON, action_dim=5, add_pos_embed=True)
        self.hidden_size = self.vision_hidden_size = WIDTH
        self.num_inference_timesteps, self.game_mapping = 3, {None: 0, "chess": 1, "go": 2}
        self.vision_encoder = nn.Conv2d(3, WIDTH, 16, 16)
        self.vl_self_attention_model, self.model = Mixer(), Mixer()
        self.action_encoder, self.action_decoder = PerEmbodiment(5, WIDTH), PerEmbodiment(WIDTH, 5)
        self.game_embedding, self.position_embedding = nn.Embedding(3, WIDTH), nn.Embedding(HORIZON, WIDTH)

    def prepare_input_embs(self, vl_token_ids, sa_token_ids, vision, action, dropped_images, game_ids=None):
        context, tokens = (vision.new_zeros(*ids.shape, WIDTH) for ids in (vl_token_ids, sa_token_ids))
        shown = vision[~dropped_images].flatten(0, 1)
        assert len(shown) == int((vl_token_ids == IMAGE).sum()), "the frames do not fill the image tokens"
        assert SEPARATOR not in vl_token_ids
        context[vl_token_ids == IMAGE] = shown
        if game_ids is not None and GAME in vl_token_ids:
            assert (vl_token_ids == GAME).sum(1).tolist() == [1] * len(game_ids)
            context[vl_token_ids == GAME] = self.game_embedding(game_ids)
        tokens[sa_token_ids == ACTION] = action.flatten(0, 1)
        return context, tokens + self.position_embedding.weight[: tokens.shape[1]]

    def noise(self, images):
        return torch.randn(size=(len(images), HORIZON, 5), dtype=images.dtype, device=images.device)

    def see(self, data):
        patches = self.vision_encoder(data["images"].flatten(0, 1)).float().flatten(2).transpose(1, 2)
        return patches.unflatten(0, data["images"].shape[:2])

    def velocity(self, x, step, data, seen, game_ids=None):
        features = self.action_encoder(x, data["embodiment_id"]) + torch.tensor([step]).to(x.device)
        ids = data["vl_token_ids"], data["sa_token_ids"]
        context, tokens = self.prepare_input_embs(*ids, seen, features, data["dropped_images"], game_ids=game_ids)
        mixed = self.model(tokens, self.vl_self_attention_model(context, context))
        return self.action_decoder(mixed, data["embodiment_id"]) / self.num_inference_timesteps

    @torch.inference_mode()
    def get_action(self, data, old_layout=False):
        x, seen = self.noise(data["images"]), self.see(data)
        for step in range(self.num_inference_timesteps):
            x = x + self.velocity(x, step, data, seen, data["game_ids"])
        return {"action_tensor": x}

    @torch.inference_mode()
    def get_action_with_cfg(self, data_cond, data_uncond, cfg_scale=1.0):
        x, branches = self.noise(data_cond["images"]), [(data, self.see(data)) for data in (data_cond, data_uncond)]
        for step in range(self.num_inference_timesteps):
            guided, plain = (self.velocity(x, step, *branch) for branch in branches)
            x = x + (1 + cfg_scale) * guided - cfg_scale * plain
        return {"action_tensor": x}


def inputs(seed, shown=2, game=1, embodiment=0, batch=1, device="cpu"):
    """One call's dict, with the latest `shown` of two frames."""
    ids = [GAME] + [IMAGE] * PATCHES * shown
    data = {
        "images": torch.randn(batch, 2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(seed)),
        "dropped_images": torch.tensor([[shown < 2, shown < 1]] * batch),
        "vl_token_ids": torch.tensor([[0] * (10 - len(ids)) + ids] * batch),
        "vl_attn_mask": torch.tensor([[False] * (10 - len(ids)) + [True] * len(ids)] * batch),
        "sa_token_ids": torch.full((batch, HORIZON), ACTION),
        "embodiment_id": torch.full((batch,), embodiment),
        "game_ids": torch.full((batch,), game),
    }
    return {key: value.to(device) for key, value in data.items()} | {"game": [f"game {game}"]}
