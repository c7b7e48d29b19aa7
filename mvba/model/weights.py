"""Where weights come from: the release's first draw, or a model with another number of slots."""

from collections.abc import Mapping

from torch import Tensor, nn

from datamodules.support.errors import require


def draw_as_released(stage: nn.Module, is_encoder: bool = False) -> None:
    """Xavier uniform; Kaiming normal in the encoder; an orthogonal recurrence; biases at 0."""
    for layer in stage.modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.GRUCell):
            continue
        for name, values in layer.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(values)
            elif name == "weight_hh":
                nn.init.orthogonal_(values)
            elif is_encoder:
                nn.init.kaiming_normal_(values, mode="fan_out", nonlinearity="relu")
            else:
                nn.init.xavier_uniform_(values)


def load_with_other_slots(
    module: nn.Module, weights: Mapping[str, Tensor], slots: int, source: object, prefix: str = ""
) -> list[str]:
    """Copies those of `weights` that `module` has. Of a tensor below `prefix` with a row for each
    slot, the rows that both have are copied. Returns the parameters that are left with new rows.
    """
    state, learned, grown = module.state_dict(), dict(module.named_parameters()), []
    for key in state.keys() & weights.keys():
        own, other = state[key], weights[key]
        if not isinstance(own, Tensor) or own.shape == other.shape:
            state[key] = other
            continue
        odd = [at for at, (a, b) in enumerate(zip(own.shape, other.shape, strict=False)) if a != b]
        require(
            key.startswith(prefix)
            and own.ndim == other.ndim
            and [own.shape[at] for at in odd] == [slots],
            f"{source}: its weights do not fit the model ({key} has shape {tuple(other.shape)}, "
            f"not {tuple(own.shape)})",
        )
        shared = min(slots, other.shape[odd[0]])
        own.narrow(odd[0], 0, shared).copy_(other.narrow(odd[0], 0, shared))
        grown += [key] * (shared < slots and key in learned)
    module.load_state_dict(state)
    return sorted(grown)
