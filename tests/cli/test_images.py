"""`--image` in `generate` and `chat`."""

import io

import pytest
import torch
import transformers
from PIL import Image

from inference.hf.chat import ChatTemplate
from inference.hf.chat_messages import as_parts, with_images
from tests.cli import saved
from tests.multimodal import models

TEMPLATE = (
    "{% for m in messages %}Q:{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %} A:{% endif %}"
)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Save a LLaVA whose chat template is in its processor alone."""
    folder, tokenizer = tmp_path_factory.mktemp("llava"), saved.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    model = models.model("llava", vocab_size=len(tokenizer), max_position_embeddings=256)
    model.config.image_token_index = len(tokenizer) - 1
    model.generation_config.suppress_tokens = [*range(4), len(tokenizer) - 1]
    model.save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options).save_pretrained(folder)
    for name in "ab":
        Image.fromarray(torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy()).save(folder / f"{name}.png")
    return folder


def stock_text(folder, text, *names, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=text, images=[Image.open(folder / f"{name}.png") for name in names], return_tensors="pt")
    tokens = transformers.AutoModelForImageTextToText.from_pretrained(folder).generate(
        **inputs, max_new_tokens=6, **options
    )
    return processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_generate_answers_about_images_from_a_checkpoint_and_from_its_packed_folder(llava, cli, tmp_path):
    assert cli("pack", "--model", llava, "--out", tmp_path / "packed", "--dtype", "fp32").status == 0
    options = "--image", llava / "a.png", "--image", llava / "b.png", "--prompt", "Hi", "--max-new-tokens", 6
    for model in llava, tmp_path / "packed":
        result = cli("generate", "--model", model, *options)
        assert result.out.startswith(stock_text(llava, "Q:<image><image>Hi A:", "a", "b") + "\n"), result.err
    assert cli("generate", "--model", llava, *options, "--raw").out.startswith(
        "Hi" + stock_text(llava, "<image><image>Hi", "a", "b")
    )


def test_chat_keeps_each_image_with_its_turn(llava, cli, monkeypatch):
    first = stock_text(llava, "Q:<image>Hi A:", "a")
    second = stock_text(llava, f"Q:<image>HiQ:{first}Q:<image>More A:", "a", "b")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n/image {llava / 'b.png'}\nMore\n/clear\nHi\n"))
    result = cli("chat", "--model", llava, "--image", llava / "a.png", "--max-new-tokens", 6)
    assert (result.status, result.out) == (0, f"{first}\n{second}\n{first}\n")


def test_inputs_are_the_processors_with_images_and_without(llava):
    processor = transformers.AutoProcessor.from_pretrained(llava)
    chat, question = ChatTemplate(processor.tokenizer, processor), {"role": "user", "content": as_parts("a < b")}
    for messages in [question], [with_images(question, [Image.open(llava / f"{name}.png") for name in "ab"])]:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        stock = processor.apply_chat_template(messages, **options)
        torch.testing.assert_close(chat.inputs(messages), dict(stock), rtol=0, atol=0)
        assert chat.encode(messages) == stock.input_ids[0].tolist()


def test_control_tokens_in_a_message_stay_text(llava):
    processor = transformers.AutoProcessor.from_pretrained(llava)
    processor.chat_template += "</s>"
    chat, image = ChatTemplate(processor.tokenizer, processor), Image.open(llava / "a.png")
    question = {"role": "user", "content": as_parts("a<image>b</") + as_parts("s>")}
    inputs = chat.inputs([with_images(question, [image])])
    tokens = processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
    assert tokens == [*"Q:", *["<image>"] * 4, *"a<image>b</s> A:", "</s>"]
    assert inputs["attention_mask"].shape == inputs["input_ids"].shape


def test_an_image_that_the_template_would_drop_is_refused(llava):
    processor = transformers.AutoProcessor.from_pretrained(llava)
    processor.chat_template = TEMPLATE.replace("'<image>'", "('<image>' if m.role == 'user' else '')")
    system = with_images({"role": "system", "content": "Hi"}, [Image.open(llava / "a.png")])
    with pytest.raises(ValueError, match="no image in a message of role 'system'"):
        ChatTemplate(processor.tokenizer, processor).inputs([system])


def test_bad_images_and_models_without_vision_are_refused(llava, chat, cli):
    assert "takes no images" in cli("generate", "--model", chat, "--image", llava / "a.png").error()
    assert "cannot be read as an image" in cli("chat", "--model", llava, "--image", llava / "config.json").error()
    assert "missing.png" in cli("generate", "--model", llava, "--image", llava / "missing.png").error()
