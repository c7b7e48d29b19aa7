"""A tiny random model of SmolVLM's kind, beside direct calls of it."""

import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import probing
from probing.backbones import open_backbone

TEMPLATE = (
    "User:{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %} Assistant:"
)


@pytest.fixture
def saved():
    """Each letter is a token, so that every answer has several."""
    letters = Tokenizer(models.WordLevel({x: n for n, x in enumerate(string.printable)}, "?"))
    letters.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="~")
    size = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessor(size=size, max_image_size=size)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 3, "initializer_range": 0.5}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        text_config=sizes | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    model.save_pretrained("vlm")
    processor.save_pretrained("vlm")
    return model, processor


@torch.no_grad()
def test_likelihoods_are_those_of_whole_forward_passes(saved):
    model, processor = saved
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    asked = "User:<image>Why? Answer the question using a single word or phrase. Assistant:"

    def direct(image, answer):
        text = f"{asked} {answer}"
        inputs = processor(
            images=[image.numpy()], text=[text], do_image_splitting=False, return_tensors="pt"
        )
        count = 1 + len(answer)
        log_p = model(**inputs).logits[0, -count - 1 : -1].log_softmax(1)
        return log_p.gather(1, inputs["input_ids"][0, -count:, None]).sum()

    due = [
        [direct(image, x).logaddexp(direct(image, x.capitalize())) for x in ("red", "blue")]
        for image in pixels
    ]
    ours = open_backbone("./vlm", to_answer=True)
    scores = ours.score(pixels.permute(0, 3, 1, 2) / 255, ["Why?"] * 2, ["red", "blue"])
    torch.testing.assert_close(scores, torch.tensor(due), atol=1e-3, rtol=1e-4)


def test_both_tasks_run_on_its_blocks(saved):
    settings = {"question_objects": [2], "question_trials": 2, "interchange_trials": 2}
    result = probing.probe("./vlm", tasks=["questions", "interchange"], **settings, cache=None)
    assert result.questions["test"].tolist() == ["colour", "search", "count"]
    assert result.interchange["layer"].tolist() == ["block1", "block2", "block3"]
