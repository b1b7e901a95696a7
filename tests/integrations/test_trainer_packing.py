"""``LeanLossMixin`` in TRL's ``SFTTrainer``, on packed and padding-free batches."""

import datasets
import pytest
import torch
import trl

from tests import tiny
from thalweg.integrations.transformers import LeanLossMixin


class LeanSFT(LeanLossMixin, trl.SFTTrainer):
    pass


def sft(kind, folder, model=None, **options):
    model, rows = model or tiny.model(), datasets.Dataset.from_list(tiny.sums(12))
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "bf16": False}
    settings |= {"use_cpu": tiny.DEVICE.type == "cpu", "max_length": 64}
    return kind(
        model,
        trl.SFTConfig(folder, **settings | options),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tiny.tokenizer(),
        optimizers=(torch.optim.SGD(model.parameters(), 0.1), None),
    )


@pytest.mark.filterwarnings("error:.*(falls back|stock pass)")
@pytest.mark.parametrize(
    "options",
    [
        {"packing": True},
        {"packing": True, "pad_to_multiple_of": 16, "padding_free": True},
        {"padding_free": True, "max_length": None},
        {"packing": True, "packing_strategy": "wrapped"},
    ],
)
def test_packed_batches_train_as_in_trl(tmp_path, options):
    lean, stock = (sft(kind, tmp_path, **options) for kind in (LeanSFT, trl.SFTTrainer))
    assert lean.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    torch.testing.assert_close(tiny.weights(lean.model), tiny.weights(stock.model))
    assert lean.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


def test_no_sequence_sees_another_even_in_a_model_that_ignores_positions(tmp_path):
    losses = [
        sft(LeanSFT, tmp_path, tiny.model("bloom"), max_length=None, padding_free=free).train()
        for free in (True, False)
    ]
    assert losses[0].training_loss == pytest.approx(losses[1].training_loss, rel=1e-5)


def test_another_loss_is_refused(tmp_path):
    with pytest.raises(ValueError, match="loss_type='dft'"):
        sft(LeanSFT, tmp_path, loss_type="dft").train()
