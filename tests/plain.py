"""The `paper` recipe as its equations read: a loop over slots, keys and values projected in
every iteration, the power law applied to the whole product. It uses the weights of an `MVBA`,
so it serves as an oracle.
"""

from typing import Any

import torch
from torch import Tensor

from mvba.models.plain_attention import PlainSlotAttention


def enhance(x: Tensor, alpha: Tensor) -> Tensor:
    """sign(x) |x|^α over its mean magnitude, for one slot: x is B x anything, α is B."""
    rest = tuple(range(1, x.ndim))
    powered = x.sign() * x.abs().clamp(min=1e-12) ** alpha.view(-1, *[1] * len(rest))
    return powered / (powered.abs().mean(rest, keepdim=True) + 1e-8)


def slot_attention(stage: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs B x N x C -> slots B x K x D, and attention B x K x N."""
    noise = stage.fixed_noise.expand(len(inputs), -1, -1)
    noise = torch.randn_like(noise) if stage.training else noise
    slots = stage.first_slots(noise)
    is_plain = isinstance(stage, PlainSlotAttention)

    def heads(x: Tensor) -> Tensor:
        return x.unflatten(2, (stage.heads, -1)).transpose(1, 2)

    for _ in range(stage.iterations):
        query = heads(stage.query(stage.norm(slots)))
        keys = heads(stage.key(inputs))
        values = heads(stage.value(inputs))
        attention = (query @ keys.mT / query.shape[3] ** 0.5).softmax(2)
        weights = attention / (attention.sum(3, keepdim=True) + 1e-8) if is_plain else attention
        slots = stage.update(slots, (weights @ values).transpose(1, 2).flatten(2))
    return slots, attention.mean(1)


def _where(stage: Any, inputs: Tensor, slots: Tensor, alpha: Tensor, side: int) -> Tensor:
    maps = []
    for k in range(slots.shape[1]):
        logits = (stage.key(inputs) @ stage.query(slots[:, k])[..., None]) / 32**0.5
        logits = enhance(logits, alpha[:, k]).view(-1, 1, side, side)
        for block in stage.refine:
            logits = logits + 0.1 * block(logits)
        maps.append(logits.flatten(1))
    return torch.stack(maps, 1).softmax(1)


def _what(stage: Any, inputs: Tensor, slots: Tensor, maps: Tensor, alpha: Tensor) -> Tensor:
    transformed = stage.transform(inputs)
    bound = []
    for k in range(slots.shape[1]):
        enhanced = enhance(transformed * (maps[:, k, :, None] + 0.1), alpha[:, k])
        pooled = (enhanced * (maps[:, k] / 0.1).softmax(1)[..., None]).sum(1)
        gate = stage.gate(torch.cat([slots[:, k], pooled], 1)).sigmoid()
        bound.append(stage.out(pooled * gate))
    return torch.stack(bound, 1)


def plain_loss(model: Any, images: Tensor) -> Tensor:
    """The mean squared error on prepared images."""
    features = model.encoder(images)
    inputs = features.flatten(2).mT
    side = features.shape[2]
    slots, attention = slot_attention(model.slot_attention, inputs)
    alpha = {
        stream: model.alphas[stream](slots)
        if stream in model.alphas
        else torch.ones_like(slots[..., 0])
        for stream in ("where", "what")
    }
    maps = torch.full_like(attention, 1 / slots.shape[1])
    if model.where is not None:
        maps = _where(model.where, inputs, slots, alpha["where"], side)
    if model.what is not None:
        slots = _what(model.what, inputs, slots, maps, alpha["what"])
    elif model.readout is not None:
        slots = slots + model.readout.mlp(maps @ inputs / (maps.sum(2, keepdim=True) + 1e-3))
    decoded = [model.decoder(slot, maps) for slot in slots.split(1, 1)]
    values, logits = (torch.cat(parts, 1) for parts in zip(*decoded, strict=True))
    return ((logits.softmax(1)[:, :, None] * values).sum(1) - images).square().mean()
