"""The world model's network: a transformer over the positions of one frame, steered by the flow's time."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unpause import Refused
from unpause.recipes.clips.sinusoids import sinusoids

TYPICAL_CHANGE = 0.3  # of a latent's entries, from one frame to the next


class Modulation(nn.Module):
    """Adaptive layer norm: the time sets a scale, a shift, and a gate for the branch that follows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, tokens: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.project(time)[:, None].chunk(3, dim=-1)
        return F.layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift, 1 + gate


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = Modulation(width), Modulation(width)
        self.qkv, self.attended = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        normed, gate = self.before_attention(tokens, time)
        query, key, value = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + gate * self.attended(
            F.scaled_dot_product_attention(query, key, value).movedim(1, 2).flatten(2)
        )
        normed, gate = self.before_mlp(tokens, time)
        # A gated MLP, because motion is a product: of a change in time and a slope in space.
        switch, signal = self.expand(normed).chunk(2, dim=-1)
        return tokens + gate * self.contract(F.silu(switch) * signal)


class FlowTransformer(nn.Module):
    """A token is one position: its 3x3 neighbourhood in the noisy frame and in every frame of the context."""

    def __init__(self, channels: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        if width % 4 or width % heads:
            raise Refused(f"model.width ({width}) must be a multiple of 4 and of model.heads ({heads}).")
        self.width = width
        self.embed = nn.Conv2d((context + 1) * channels, width, 3, padding=1)
        self.embed_position = nn.Linear(width, width)
        self.embed_time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.read_out = nn.Linear(width, channels)
        for layer in self.read_out, self.embed_position:
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, noisy: Tensor, context: Tensor, time: Tensor) -> Tensor:
        """The velocity that leads from `noisy` (batch, channels, height, width) to the frame after `context`.

        Were that frame the last one plus Gaussian noise, the best velocity would have a closed form.
        The transformer learns only what that leaves out, scaled to unit variance.
        """
        last, t = context[:, -1], time.view(-1, 1, 1, 1)
        spread = (((1 - t) * TYPICAL_CHANGE) ** 2 + t**2).sqrt()
        surprise = (noisy - (1 - t) * last) / spread
        gaussian = last + ((1 - t) * TYPICAL_CHANGE**2 - t) / spread * surprise
        changes = context.diff(dim=1).flatten(1, 2) / TYPICAL_CHANGE
        return gaussian + TYPICAL_CHANGE / spread * self._transform(torch.cat([surprise, last, changes], dim=1), time)

    def _transform(self, features: Tensor, time: Tensor) -> Tensor:
        grid = features.shape[-2:]
        places = torch.cartesian_prod(*(torch.arange(side, device=features.device) for side in grid))
        tokens = self.embed(features).flatten(2).mT
        tokens = tokens + self.embed_position(sinusoids(places, self.width // 2, fastest=2).flatten(1))
        time = self.embed_time(sinusoids(time, self.width, fastest=50))
        for block in self.blocks:
            tokens = block(tokens, time)
        return self.read_out(tokens).mT.unflatten(2, grid)
