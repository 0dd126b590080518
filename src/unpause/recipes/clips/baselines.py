"""Ways to continue a clip that need no network: copy its last frame, shift it, or move each part by its own flow."""

import torch
from torch import Tensor
from torch.nn import functional as F

from unpause.recipes.clips.quality import psnr

# As shares of the picture's longer side.
BLURS = (1 / 1024, 1 / 64, 1 / 48, 1 / 32, 1 / 24, 1 / 16, 1 / 12, 1 / 8, 1 / 6, 1 / 4)
FASTEST = 1 / 10  # in one frame, along each axis
FLOW_WINDOW = 1 / 14
FLOW_STEPS = 8  # from standing still to the fastest
FINEST_STEP = 1 / 16  # of a pixel, in the search for the camera's velocity


class Extrapolation:
    """Blurs each guess as suits a batch of known clips best at each step ahead, and reads actions as they do."""

    def __init__(self, known: dict[str, Tensor], given: int, follows_actions: bool = False) -> None:
        self.given, self.velocity_of_action = given, None
        clips = known["frames"]
        if follows_actions:
            velocities = find_velocity(clips[:, given - 1], clips[:, given : given + 1])
            self.velocity_of_action = known["action"][:, given].pinverse() @ velocities
        self.blurs = {name: best_blurs(guess, clips[:, given:]) for name, guess in self._sharp(known).items()}

    def __call__(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each baseline's guess at the frames after the given ones."""
        return {
            name: torch.stack(list(map(blur, guess.unbind(1), self.blurs[name])), dim=1)
            for name, guess in self._sharp(batch).items()
        }

    def _sharp(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        given, count = batch["frames"][:, : self.given], batch["frames"].shape[1] - self.given
        last, before = given[:, -1], given[:, max(0, self.given - 2)]
        if self.velocity_of_action is None:
            velocities = find_velocity(before, last[:, None])[:, None].expand(-1, count + 1, -1)
        else:
            velocities = batch["action"][:, self.given - 1 :] @ self.velocity_of_action
        path = velocities[:, 1:].cumsum(1)
        guesses = {"blur": last[:, None].expand(-1, count, -1, -1, -1), "shift": pan(last, path)}
        if self.given > 1:
            own_motion = find_flow(before, last) + velocities[:, 0, None, None]
            guesses["flow"] = carry(last, own_motion, path, behind=guesses["shift"])
        return guesses


def best_blurs(guess: Tensor, truth: Tensor) -> list[float]:
    scores = [psnr(blur(guess, share).flatten(0, 1), truth.flatten(0, 1)).view(len(truth), -1) for share in BLURS]
    return [BLURS[best] for best in torch.stack(scores).mean(1).argmax(0)]


def blur(pictures: Tensor, share: float) -> Tensor:
    """A Gaussian blur, whose standard deviation is this share of the longer side."""
    deviation = share * max(pictures.shape[-2:])
    places = (torch.arange(side, device=pictures.device) for side in pictures.shape[-2:])
    down, across = ((-(((at[:, None] - at) / deviation) ** 2) / 2).clamp(min=-50).softmax(1) for at in places)
    return down @ pictures @ across.T


def pixel_grid(pictures: Tensor) -> Tensor:
    """(height, width, 2): each pixel's column and row."""
    rows, columns = (torch.arange(side, device=pictures.device).float() for side in pictures.shape[-2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def pan(pictures: Tensor, path: Tensor) -> Tensor:
    """The views of a camera that has moved right and down by `path`, (batch, frames, 2) pixels."""
    grid = pixel_grid(pictures)
    places = 2 * (grid + path.float()[:, :, None, None]) / grid[-1, -1] - 1
    return torch.stack([F.grid_sample(pictures, at, "bicubic", "border", True) for at in places.unbind(1)], dim=1)


def find_velocity(pictures: Tensor, following: Tensor, power: float = 0.5, near: Tensor | float = 0) -> Tensor:
    """The camera's move that leads to `following`, (batch, 1, ...). The search goes from coarse to fine, around `near`.

    With errors to a low `power`, the few pixels that move on their own count for little.
    """

    def error(velocity: Tensor) -> Tensor:
        difference = pan(pictures, velocity[:, None]) - following
        return difference[..., 1:-1, 1:-1].abs().pow(power).flatten(1).mean(1)

    best, step, reach = pictures.new_zeros(len(pictures), 2) + near, max(pictures.shape[-2:]) / 32, 3
    while step >= FINEST_STEP:
        moves = square_of_moves(step, reach, pictures.device)
        best = best + moves[torch.stack([error(best + move) for move in moves]).argmin(0)]
        step, reach = step / 2, 1
    return best


def square_of_moves(step: float, reach: int, device: torch.device) -> Tensor:
    """(moves, 2), from the shortest to the longest, so that a tie goes to the shorter."""
    moves = step * torch.arange(-reach, reach + 1, device=device)
    moves = torch.cartesian_prod(moves, moves)
    return moves[moves.norm(dim=1).argsort(stable=True)]


def find_flow(before: Tensor, after: Tensor) -> Tensor:
    """(batch, height, width, 2): how far each pixel of `after` has come, by matching its surroundings."""
    moves = square_of_moves(FASTEST * max(after.shape[-2:]) / FLOW_STEPS, FLOW_STEPS, after.device)
    least, best = torch.full_like(after[:, 0], torch.inf), torch.zeros_like(after[:, 0], dtype=torch.long)
    for number, move in enumerate(moves):
        moved = pan(before, -move.expand(len(before), 1, 2))[:, 0]
        error = blur((moved - after).square().mean(1).sqrt(), FLOW_WINDOW)
        least, best = torch.minimum(error, least), best.masked_fill(error < least, number)
    return moves[best]


def carry(pictures: Tensor, motion: Tensor, path: Tensor, behind: Tensor) -> Tensor:
    """Moves each pixel on by its own motion, while the camera follows its path. What moves covers what does not."""
    grid, (height, width) = pixel_grid(pictures), pictures.shape[-2:]
    priority = (motion.norm(dim=-1) * 64 / max(height, width)).clamp(max=3).exp()[:, None]
    values, frames = torch.cat([pictures * priority, priority], dim=1), []
    for age, (moved, rest) in enumerate(zip(path.unbind(1), behind.unbind(1), strict=True), start=1):
        colours, weights = splat(values, grid + age * motion - moved[:, None, None]).split([3, 1], dim=1)
        frames.append((colours + 0.01 * rest) / (weights + 0.01))
    return torch.stack(frames, dim=1)


def splat(values: Tensor, places: Tensor) -> Tensor:
    """Shares each pixel's values among the four pixels around its place. What lands outside is lost."""
    sums, (height, width) = torch.zeros_like(values).flatten(2), values.shape[-2:]
    for corner in (0, 0), (0, 1), (1, 0), (1, 1):
        pixel = places.floor() + places.new_tensor(corner)
        nearest = pixel.clamp(min=0).minimum(places.new_tensor([width - 1, height - 1]))
        share = (1 - (places - pixel).abs()).prod(-1) * (nearest == pixel).all(-1)
        targets = (nearest[..., 1] * width + nearest[..., 0]).long().flatten(1)[:, None].expand_as(sums)
        sums.scatter_add_(2, targets, (values * share[:, None]).flatten(2))
    return sums.unflatten(2, (height, width))
