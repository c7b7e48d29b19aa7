"""Tiny random vision-language models, beside direct calls of them."""

import string

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import probing
from datamodules import InputError
from probing.backbones import open_backbone

TEMPLATE = (
    "User:{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %} Assistant:"
)


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 3, "initializer_range": 0.5}
VISION = SIZES | {"image_size": 32, "patch_size": 8}


def by_letters(**special):
    """Each letter is a token, so that every answer has several."""
    letters = Tokenizer(models.WordLevel({x: n for n, x in enumerate(string.printable)}, "?"))
    letters.pre_tokenizer = pre_tokenizers.FixedLength(1)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="~", **special)


def save(*parts):
    for part in parts:
        part.save_pretrained("vlm")


@pytest.fixture
def saved():
    tokenizer = by_letters()
    size = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessor(size=size, max_image_size=size)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE)
    config = transformers.Idefics3Config(
        vision_config=VISION,
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    save(model, processor)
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

    expected = [
        [direct(image, x).logaddexp(direct(image, x.capitalize())) for x in ("red", "blue")]
        for image in pixels
    ]
    ours = open_backbone("./vlm", to_answer=True)
    scores = ours.score(pixels.permute(0, 3, 1, 2) / 255, ["Why?"] * 2, ["red", "blue"])
    torch.testing.assert_close(scores, torch.tensor(expected), atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_both_tasks_run_on_its_blocks(saved):
    settings = {"question_objects": [2], "question_trials": 2, "interchange_trials": 2}
    result = probing.probe("./vlm", tasks=["questions", "interchange"], **settings, cache=None)
    assert result.questions["test"].tolist() == ["colour", "search", "count"]
    assert result.interchange["layer"].tolist() == ["block1", "block2", "block3"]


def test_no_caption_is_scored_by_weights_that_the_checkpoint_lacks():
    config = transformers.BlipConfig(vision_config=VISION, text_config=SIZES)
    save(transformers.BlipForConditionalGeneration(config), by_letters())
    save(transformers.BlipImageProcessor(size={"height": 32, "width": 32}))
    with pytest.raises(InputError, match=r"text_model|projection"):
        probing.probe("./vlm", tasks=["captions"], cache=None)


@torch.no_grad()
def test_both_towers_of_naflex_equal_its_own():
    tokenizer = by_letters()
    text = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    vision = SIZES | {"num_patches": 16, "patch_size": 8}
    model = transformers.Siglip2Model(
        transformers.Siglip2Config(vision_config=vision, text_config=text)
    ).eval()
    images = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    save(model, images, tokenizer)
    wide = [Image.effect_mandelbrot((70, 30), (-2, -1, 1, 1), 20).convert("RGB")]
    tokens = tokenizer(["a cat"], padding="max_length", max_length=16, return_tensors="pt")
    expected = model(**images(wide, return_tensors="pt"), **tokens)

    ours = open_backbone("./vlm").dual_encoder("foils", 32)
    cosine = torch.cosine_similarity(ours.image(wide), ours.text(["a cat"]))
    torch.testing.assert_close(cosine, (expected.image_embeds * expected.text_embeds).sum(1))


@torch.no_grad()
def test_paligemma_sees_its_whole_prompt_and_none_of_the_answer_ahead():
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(images, by_letters(bos_token="^", eos_token="$"))
    text = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.PaliGemmaConfig(
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=SIZES | text | {"vocab_size": len(processor.tokenizer)},
        image_token_index=processor.image_token_id,
        projection_dim=16,
        hidden_size=16,
    )
    model = transformers.PaliGemmaForConditionalGeneration(config).eval()
    save(model, processor)
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)

    def direct(answer):
        prompt = "<image>Why? Answer the question using a single word or phrase."
        inputs = processor(pixels.numpy(), prompt, suffix=answer, return_tensors="pt")
        log_p = model(**inputs).logits[0, -len(answer) - 2 : -2].log_softmax(1)
        return log_p.gather(1, inputs["input_ids"][0, -len(answer) - 1 : -1, None]).sum()

    ours = open_backbone("./vlm", to_answer=True)
    score = ours.score(pixels.permute(2, 0, 1)[None] / 255, ["Why?"], ["red"])
    assert float(score) == pytest.approx(float(direct("red").logaddexp(direct("Red"))), abs=1e-3)
