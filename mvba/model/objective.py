"""The training loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mvba.model.network import MVBA
from mvba.model.outputs import Binding, Painting, Rendering
from mvba.model.teacher import teacher_loss


def sample_pixels(inputs: Tensor, jitter: Tensor, edge_share: float) -> tuple[Tensor, Tensor]:
    """P pixel numbers for each image, mostly at edges, and weights that keep a mean unbiased.

    `jitter` is B x P, uniform in [0, 1): sample i falls in the i-th P-tile of the distribution.
    """
    across = F.pad(inputs.diff(dim=3).abs().sum(1, keepdim=True), (0, 1))
    down = F.pad(inputs.diff(dim=2).abs().sum(1, keepdim=True), (0, 0, 0, 1))
    edges = F.avg_pool2d(across + down, 3, 1, 1).flatten(1) + 1e-6
    cells, samples = edges.shape[1], jitter.shape[1]
    chance = edge_share * edges / edges.sum(1, keepdim=True) + (1 - edge_share) / cells
    targets = (torch.arange(samples, device=jitter.device) + jitter) / samples
    pixels = torch.searchsorted(chance.cumsum(1), targets).clamp(max=cells - 1)
    return pixels, 1 / (cells * chance.gather(1, pixels))


def objective(
    model: MVBA,
    inputs: Tensor,
    jitter: Tensor | None,
    ramp: Tensor | float,
    lessons: Tensor | None = None,
) -> dict[str, Tensor]:
    """`loss` = `error` + ramp · (segment_cost · Σ_k √area_k + blur_cost · mean(1 - Σ_k mask_k²)).

    √a + √b > √(a + b), so one slot is cheaper than two on one object, and spare slots go empty.
    With `lessons`, the teacher's cost is added. So is a term of the user's, as `loss_CLASS`.
    `alpha_*` are means over slots. `slots_used` counts those with most of some pixel.
    """
    recipe, target = model.recipe, inputs.flatten(2)
    pixels, weights = None, torch.ones_like(target[:, 0])
    if jitter is not None:
        pixels, weights = sample_pixels(inputs, jitter, recipe.edge_share)
        target = target.take_along_dim(pixels[:, None], 2)
    bound: Binding = model(inputs)
    out = model.paint(bound.slots, bound.maps, pixels)
    error = ((out.mixture - target).square().mean(1) * weights).mean()
    figures = {"loss": error, "error": error}
    if recipe.segment_cost or recipe.blur_cost:
        segments = ((out.masks * weights[:, None]).mean(2) + 1e-4).sqrt().sum(1).mean()
        blur = ((1 - out.masks.square().sum(1)) * weights).mean()
        figures["loss"] = error + ramp * (recipe.segment_cost * segments + recipe.blur_cost * blur)
        figures |= {"segment_cost": segments, "blur_cost": blur}
    if lessons is not None:
        figures["teacher_cost"] = teacher_loss(bound.features, bound.maps, lessons, pixels)
        figures["loss"] = figures["loss"] + recipe.teacher_cost * figures["teacher_cost"]
    figures["slots_used"] = (out.masks.detach().amax(2) > 0.5).sum() / len(inputs)
    if model.loss is not None:

        def paint_all() -> Painting:
            return out if pixels is None else model.paint(bound.slots, bound.maps)

        term = model.loss(Rendering(inputs, bound.slots, bound.maps, out.masks, weights, paint_all))
        figures |= {
            "loss": figures["loss"] + term,
            f"loss_{type(model.loss).__name__}": term.float(),
        }
    for name in ("alpha_where", "alpha_what"):
        if (alpha := getattr(bound, name)) is not None:
            figures[name] = alpha.detach().mean()
    return figures
