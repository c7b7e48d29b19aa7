"""Vision-language models, which give the likelihood of fixed answers to a question."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.utils.errors import InputError, first_line, require
from probing.backbones.base import Backbone
from probing.backbones.hooked import top_layers
from probing.backbones.submodules import nameable
from probing.device import evaluating, exact_float32

SCORE_FORM = "score(images, prompts, answers), which gives log-likelihoods, B x answers"
_DESCRIBE = "Describe the image in one sentence."


class Answerer(Backbone):
    """A module of the user's that has `score`. It gets images in [0, 1], and a prompt for each."""

    def log_likelihoods(self, images: Tensor, prompts: list[str], answers: list[str]) -> Any:
        return self.module.score(images, prompts, answers)  # type: ignore[operator]

    def layer_paths(self, wanted: Sequence[str] | None) -> dict[str, str]:
        """Returns the name of each layer's module."""
        known = self.submodules()
        for layer in wanted or []:
            require(
                layer in known,
                f"layers: {self.name} has no layer {layer!r}; it has {nameable(known)}",
            )
        return {layer: layer for layer in wanted or top_layers(self.module)}

    def text_start(self) -> int | None:
        """Returns where the text after the image began in the last prompt,
        if the model can tell.
        """
        return None

    def caption_likelihoods(self, images: Tensor, prompts: list[str], captions: list[str]) -> Any:
        """Returns the log-likelihood per word, so that a longer caption is not less likely."""
        totals = torch.as_tensor(self.log_likelihoods(images, prompts, captions)).cpu()
        return totals / torch.tensor([max(1, len(caption.split())) for caption in captions])

    def score(self, images: Tensor, prompts: list[str], answers: list[str]) -> Tensor:
        return self._checked(self.log_likelihoods, images, prompts, answers)

    def score_captions(self, images: Tensor, captions: list[str]) -> Tensor:
        return self._checked(self.caption_likelihoods, images, [_DESCRIBE] * len(images), captions)

    def _checked(
        self, method: Callable[..., Any], images: Tensor, prompts: list[str], answers: list[str]
    ) -> Tensor:
        """Calls a scoring method, and returns its checked result as B x answers, on the CPU."""
        try:
            with torch.no_grad(), exact_float32(), evaluating(self.module):
                scores = method(images.to(self.device), prompts, answers)
                scores = torch.as_tensor(scores).float().cpu()
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, KeyError, IndexError) as error:
            raise InputError(
                f"backbone {self.name}: fails on the prompt {prompts[0]!r} ({first_line(error)})"
            ) from error
        require(
            scores.shape == (len(images), len(answers)),
            f"backbone {self.name}: gives scores of shape {tuple(scores.shape)} for {len(images)} "
            f"images and {len(answers)} answers; it needs {SCORE_FORM}",
        )
        require(  # an impossible answer may have minus infinity
            not scores.isnan().any() and scores.amax(1).isfinite().all(),
            f"backbone {self.name}: its scores of the answers are NaN or infinite",
        )
        return scores


def as_answerer(backbone: Backbone, task: str) -> Answerer:
    """Returns a backbone as a model that answers questions, or raises if it cannot."""
    if isinstance(backbone, Answerer):
        return backbone
    require(
        callable(getattr(backbone.module, "score", None)),
        f"{task}: {backbone.name} answers no questions; give an image-text-to-text model of "
        f"Hugging Face, or a module that has {SCORE_FORM}",
    )
    return Answerer(backbone.name, backbone.module)
