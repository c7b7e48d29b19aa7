"""The image-text-to-text models of the transformers library, such as SmolVLM and LLaVA."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from datamodules.utils.errors import InputError, require
from probing.backbones.answerers import Answerer
from probing.backbones.base import Activation
from probing.backbones.digests import digest
from probing.backbones.submodules import nameable

_INSTRUCTION = "Answer the question using a single word or phrase."
_USUAL_SIZE = 448

Tokens = tuple[int, ...]
Continuation = Callable[[str], tuple[Tokens, Tensor]]
"""Takes an answer. Returns its tokens, and the log-likelihood of each."""


def _in_either_form(of_tokens: Continuation, answer: str) -> Tensor:
    """Forms with the same tokens count once."""
    forms = dict(map(of_tokens, [answer, answer.capitalize()]))
    return torch.stack([own.sum() for own in forms.values()]).logsumexp(0)


class ImageTextToText(Answerer):
    """A picture is one tile. An answer's likelihood is summed over its small and capital forms."""

    module: Any

    def __init__(self, name: str, model: Any, processor: Any) -> None:
        super().__init__(name, model)
        require(
            not model.config.is_encoder_decoder,
            f"backbone {name}: it has an encoder for its prompts, which is not supported",
        )
        self.processor = processor
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False
        size = getattr(getattr(model.config, "vision_config", None), "image_size", None)
        self.fixed_size = size if isinstance(size, int) and size <= 1024 else _USUAL_SIZE
        self._image_tokens: dict[str, Any] = {}  # of the last two pictures, by their digest
        self._text_start: int | None = None
        takes = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"  # its older name

    def activations(self, inputs: Tensor) -> dict[str, Activation]:
        raise InputError(
            f"backbone {self.name}: it was opened to answer questions; run the tasks questions, "
            "interchange and foils apart from the others"
        )

    def settings(self) -> object:
        about_processor = self.processor.to_json_string(), self.processor.chat_template
        return self.module.config.to_json_string(), about_processor, transformers.__version__

    def layer_paths(self, wanted: Sequence[str] | None) -> dict[str, str]:
        """Returns the blocks of the language model."""
        count = self.module.config.get_text_config().num_hidden_layers
        lists = [x for x in self.module.get_decoder().modules() if isinstance(x, nn.ModuleList)]
        blocks = next((blocks for blocks in lists if len(blocks) == count), None)
        require(blocks is not None, f"backbone {self.name}: its language model has no blocks")
        path = next(name for name, part in self.module.named_modules() if part is blocks)
        paths = {f"block{number + 1}": f"{path}.{number}" for number in range(count)}
        submodules = [name for name in self.submodules() if name.startswith(f"{path}.")]
        for layer in wanted or []:
            require(
                layer in paths or layer in submodules,
                f"layers: {self.name} has block1 to block{count}, not {layer!r}; their submodules "
                f"are {nameable(submodules)}",
            )
        blocks_wanted = {name: x for name, x in paths.items() if not wanted or name in wanted}
        return blocks_wanted | {name: name for name in submodules if name in (wanted or ())}

    def text_start(self) -> int | None:
        return self._text_start

    def log_likelihoods(self, images: Tensor, prompts: list[str], answers: list[str]) -> Tensor:
        rows = []
        for image, prompt in zip(images, prompts, strict=True):
            of_tokens = self._after(image, f"{prompt} {_INSTRUCTION}")
            rows.append([_in_either_form(of_tokens, answer) for answer in answers])
        return torch.tensor(rows)

    def caption_likelihoods(
        self, images: Tensor, prompts: list[str], captions: list[str]
    ) -> Tensor:
        """Returns the mean over each caption's tokens."""
        rows = []
        for image, prompt in zip(images, prompts, strict=True):
            of_tokens = self._after(image, prompt)
            rows.append([of_tokens(caption)[1].mean() for caption in captions])
        return torch.tensor(rows)

    def _after(self, image: Tensor, question: str) -> Continuation:
        """Runs the model on the question once, for any number of answers."""
        text = self._conversation(question)
        inputs = self._processed(image, text)
        image_token = getattr(self.module.config, "image_token_id", None)
        places = (inputs["input_ids"][0] == image_token).nonzero() if image_token else []
        self._text_start = int(places[-1]) + 1 if len(places) else None
        with self._remembering(image):
            after_prompt = self.module(**inputs, use_cache=True, logits_to_keep=1)

        # For each beginning of an answer, the distribution of the token that follows it.
        following = {Tokens(): after_prompt.logits[0, -1].float().log_softmax(0)}

        def of_tokens(answer: str) -> tuple[Tokens, Tensor]:
            tokens = self._tokens(text, answer)
            if tokens[:-1] not in following:
                beginning = torch.tensor([tokens[:-1]], device=self.device)
                cache = {self._cache_name: copy.deepcopy(getattr(after_prompt, self._cache_name))}
                logits = self.module(input_ids=beginning, **cache).logits[0]
                for length, row in enumerate(logits.float().log_softmax(1), 1):
                    following[tokens[:length]] = row
            return tokens, torch.stack([following[tokens[:n]][x] for n, x in enumerate(tokens)])

        return of_tokens

    def _processed(self, image: Tensor, text: str) -> Any:
        """Runs the model's processor on a prompt.

        Some processors, such as PaliGemma's, end the prompt with a line break themselves.
        """
        pixels = (255 * image).round().byte().permute(1, 2, 0).cpu().numpy()
        tokenizer = self.processor.tokenizer
        has_start = tokenizer.bos_token and text.startswith(tokenizer.bos_token)

        def processed(text: str) -> Any:
            return self.processor(
                images=[pixels], text=[text], add_special_tokens=not has_start, return_tensors="pt"
            )

        inputs = processed(text.removesuffix("\n"))
        last_token = tokenizer.decode(inputs["input_ids"][0, -1:])
        if text.endswith("\n") and not last_token.endswith("\n"):
            inputs = processed(text)
        inputs.pop("labels", None)  # they are for training
        return inputs.to(self.device)

    def _conversation(self, question: str) -> str:
        if not self.processor.chat_template:
            return f"{getattr(self.processor, 'image_token', '')}{question}\n"
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=True))

    def _tokens(self, text: str, answer: str) -> Tokens:
        """Returns the answer's tokens as they would follow `text`."""
        encode = self.processor.tokenizer.encode
        space = "" if text[-1].isspace() else " "
        before = encode(text, add_special_tokens=False)
        whole = encode(text + space + answer, add_special_tokens=False)
        if whole[: len(before)] == before:
            return tuple(whole[len(before) :])
        return tuple(encode(space + answer, add_special_tokens=False))

    @contextmanager
    def _remembering(self, image: Tensor) -> Iterator[None]:
        """Lets the vision tower, which is most of the work, run once for all questions on a
        picture.
        """
        owner = self.module.base_model
        if not hasattr(owner, "get_image_features"):
            yield
            return
        key = digest([("", image)])
        compute = owner.get_image_features

        def remembered(*arguments: Any, **named: Any) -> Any:
            if key not in self._image_tokens:
                self._image_tokens = dict(list(self._image_tokens.items())[-1:])
                self._image_tokens[key] = compute(*arguments, **named)
            return self._image_tokens[key]

        owner.get_image_features = remembered
        try:
            yield
        finally:
            del owner.get_image_features
