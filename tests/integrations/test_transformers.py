import pytest
import torch
from transformers import Trainer

from tests import processes, tiny
from tests.integrations.trainers import BATCHES, LeanTrainer, trainer, with_sgd
from tests.optim.reference import reference_step
from thalweg.optim import ABSignSGD, SpectralAdafactor


def test_training_and_evaluation_equal_the_stock_trainer(tmp_path):
    lean, stock = (
        with_sgd(kind, tmp_path, gradient_accumulation_steps=2) for kind in (LeanTrainer, Trainer)
    )
    torch.testing.assert_close(tiny.weights(lean.model), tiny.weights(stock.model))
    assert lean.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    lean.compute_metrics = lambda found: {"width": found.predictions.shape[-1]}
    assert lean.evaluate()["eval_width"] == 300


def test_absignsgd_matches_the_reference_forms_no_logits_and_resumes(tmp_path):
    def train(**resume):
        model, widths = tiny.model(), []
        model.lm_head.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
        optimizer = ABSignSGD(model, lr=1e-2, order="cyclic")
        options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        options |= {"save_strategy": "steps", "save_steps": 3}
        trainer(LeanTrainer, model, optimizer, tmp_path, **options).train(**resume)
        assert widths[-6:] == [1] * 6
        return tiny.weights(model), optimizer.blocks

    (unbroken, blocks), twin = train(), tiny.model()
    for step in range(6):
        loss = sum(twin(**batch, num_items_in_batch=1).loss for batch in BATCHES[2 * step :][:2])
        reference_step(twin, [loss], blocks[3 - step % 4], 1e-2)
    assert tiny.share_apart(unbroken, tiny.weights(twin)) < 1e-3
    assert not tiny.moved(unbroken, train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))[0])


@pytest.mark.filterwarnings("error:.*(falls back|stock pass)")
def test_mixed_precision_stays_lean_and_close_to_the_stock_trainer(tmp_path):
    lean, stock = (with_sgd(kind, tmp_path, bf16=True) for kind in (LeanTrainer, Trainer))
    torch.testing.assert_close(
        tiny.weights(lean.model), tiny.weights(stock.model), rtol=0, atol=5e-3
    )


@pytest.mark.filterwarnings("error:.*(falls back|stock pass)")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_forms_no_logits_even_where_they_are_large(tmp_path, dtype):
    model, widths = tiny.model(initializer_range=1.0).to(dtype), []
    model.lm_head.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    trainer(
        LeanTrainer, model, torch.optim.SGD(model.parameters(), 0.1), tmp_path, bf16=True
    ).train()
    assert widths[-6:] == [1] * 6


def test_a_loss_scaler_is_refused_before_a_weight_moves_inside_backward(tmp_path):
    model = tiny.model()
    made = trainer(LeanTrainer, model, SpectralAdafactor(model), tmp_path)
    made.accelerator.scaler = torch.amp.GradScaler(tiny.DEVICE.type)
    with pytest.raises(ValueError, match="GradScaler of fp16=True"):
        made.train()
    assert not tiny.moved(tiny.weights(model), tiny.weights(tiny.model()))


def test_what_needs_logits_is_refused(tmp_path):
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        with_sgd(LeanTrainer, tmp_path, label_smoothing_factor=0.1)


def test_on_two_processes(tmp_path):
    done = processes.succeed("-m", "tests.integrations.trainers", tmp_path, ranks=2)
    assert done.stdout.count("checked") == 2
