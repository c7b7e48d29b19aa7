"""Opens a model by name, folder or object, as a `Backbone`."""

import copy
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from datamodules.utils.errors import InputError, first_line, require
from datamodules.utils.files import read_json
from probing.backbones.base import Backbone
from probing.backbones.hooked import Hooked
from probing.backbones.weights import Weights, load_strictly

__all__ = ["Backbone", "open_backbone"]


def open_backbone(
    source: str | Path | nn.Module | Backbone,
    layers: Sequence[str] | None = None,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    to_answer: bool = False,
) -> Backbone:
    """Wraps a name, a folder or a module as a backbone.

    A module is never changed: `weights` go into a copy of it.

    With `to_answer`, a vision-language model is opened whole, and not for its vision tower.
    """
    require(weights is not None or weights_key is None, "weights_key needs weights")
    if isinstance(source, Backbone):
        require(weights is None, f"weights: {source.name} brings its own")
        return source
    source = getattr(source, "_orig_mod", source)  # what torch.compile has wrapped
    tuned = None if weights is None else Weights(Path(weights), weights_key)
    if isinstance(source, nn.Module) and tuned:
        source = copy.deepcopy(source)
        load_strictly(source, tuned.state(source.state_dict()), tuned)
    if isinstance(source, nn.Module):
        backbone = _adapt(source, layers, to_answer)
    else:
        backbone = _open(source, layers, tuned, to_answer)
        backbone.is_named = True
    if not isinstance(backbone, Hooked) and not hasattr(backbone.module, "pretrained_cfg"):
        backbone.named_submodules = layers or ()
    backbone.notes = [*backbone.notes, *(tuned.notes if tuned else ())]
    return backbone


def _open(
    source: str | Path, layers: Sequence[str] | None, weights: Weights | None, to_answer: bool
) -> Backbone:
    """Loads a model with its library.

    timm and transformers are imported only for a model of theirs: each takes seconds.
    """
    require(isinstance(source, str | Path), "the backbone must be a name, a folder or an nn.Module")
    name = str(source)
    path = Path(source).expanduser()
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        require(path.exists(), f"backbone {name}: no such folder")
        require(
            (path / "config.json").is_file(),
            f"backbone {name}: not a model's folder (it has no config.json)",
        )
        is_timm = "architecture" in read_json(path / "config.json")
        address = f"local-dir:{path}" if is_timm else str(path)
    else:
        is_timm = "/" not in name or name.startswith(("timm/", "hf-hub:"))
        address = name.removeprefix("timm/")
    # Without a network the hub's client reports each of its retries.
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    try:
        if is_timm:
            from probing.backbones.timm_models import open_timm

            return open_timm(name, address, layers, weights)
        from probing.backbones.transformers_models import open_transformers

        return open_transformers(name, address, weights, to_answer)
    except InputError:
        raise
    except Exception as error:  # hubs and loaders raise many kinds
        raise InputError(
            f"backbone {name}: cannot load it; check the name and the network, or give a local "
            f"folder ({first_line(error)})"
        ) from error


def _adapt(module: nn.Module, layers: Sequence[str] | None, to_answer: bool) -> Backbone:
    name = type(module).__name__
    if hasattr(module, "as_backbone"):
        backbone: Backbone = module.as_backbone(layers)  # type: ignore[operator]
        return backbone
    if hasattr(module, "pretrained_cfg"):
        from probing.backbones.timm_models import adapt_timm

        return adapt_timm(name, module, layers)
    library = sys.modules.get("transformers")
    if library and isinstance(module, library.PreTrainedModel):
        from probing.backbones.transformers_models import adapt_transformers

        return adapt_transformers(name, module, module.name_or_path, to_answer)
    return Hooked(name, module, layers)
