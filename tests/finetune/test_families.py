"""A tiny model of each family is trained, saved and loaded again under every optimizer."""

import pytest
import torch
import transformers

from tests import tiny
from tests.finetune import families
from thalweg.finetune import finetune
from thalweg.finetune._config import OPTIMIZERS

ROW = {"prompt": "What is it?", "completion": "It is the user"}


def stock_loss(folder, family):
    auto = transformers.AutoModelForImageTextToText
    auto = auto if family in families.MULTIMODAL else transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"]
    words, asked = transformers.AutoTokenizer.from_pretrained(folder), ROW["prompt"]
    prompt = words.apply_chat_template(
        [{"role": "user", "content": asked}], add_generation_prompt=True
    )
    answer = words(ROW["completion"] + "<|im_end|>", add_special_tokens=False)["input_ids"]
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt["input_ids"] + answer])).logits[0]
    predicted = logits[-len(answer) - 1 : -1]
    return torch.nn.functional.cross_entropy(predicted, torch.tensor(answer)).item()


@pytest.mark.parametrize("family", [*families.TEXT, *families.MULTIMODAL])
def test_the_result_is_the_source_with_the_weights_that_were_trained(family, tmp_path):
    source = families.save(tmp_path / "source", family)
    data, before = tiny.write_rows(tmp_path / "a.jsonl", [ROW]), tiny.saved_weights(source)
    for optimizer in OPTIMIZERS:
        out, options = tmp_path / optimizer, {"max_steps": 2, "lr": 2e-3, "samples": 0}
        record = finetune(source, data, out=out, optimizer=optimizer, eval_data=data, **options)
        after = tiny.saved_weights(out)
        assert record["eval_loss_after"] < record["eval_loss_before"], optimizer
        assert record["eval_loss_after"] == pytest.approx(stock_loss(out, family), rel=5e-3)
        assert {name: (t.shape, t.dtype) for name, t in after.items()} == {
            name: (t.shape, t.dtype) for name, t in before.items()
        }
        assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
        moved = tiny.moved(before, after)
        assert not [name for name in moved if families.NON_TEXT_MODULES.search(name)], optimizer
        if experts := {name for name in before if ".experts." in name and "bias" not in name}:
            assert moved & experts, optimizer
