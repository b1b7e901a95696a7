import pytest
import torch
from transformers import Trainer

from tests import processes, tiny
from tests.integrations.flat_trainers import FlatTrainer, reference, trainer
from thalweg.integrations.transformers import AlignSAMMixin, LeanLossMixin
from thalweg.optim import AlignSAM, SpectralAdafactor


class LeanFlatTrainer(AlignSAMMixin, LeanLossMixin, Trainer):
    pass


@pytest.mark.filterwarnings("error:.*AlignSAM")
@pytest.mark.parametrize(
    ("kind", "rows"), [(FlatTrainer, 10), (FlatTrainer, 5), (LeanFlatTrainer, 1)]
)
def test_it_follows_the_formula_however_a_step_is_split(tmp_path, kind, rows):
    made = trainer(
        tmp_path, kind, per_device_train_batch_size=rows, gradient_accumulation_steps=10 // rows
    )
    made.train()
    torch.testing.assert_close(tiny.weights(made.model), reference())
    assert -1 < made.align_sam.alignment < 1


def test_it_resumes(tmp_path):
    trainer(tmp_path, save_strategy="steps", save_steps=2).train()
    (made := trainer(tmp_path)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(tiny.weights(made.model), reference())


def test_on_two_processes(tmp_path):
    done = processes.succeed("-m", "tests.integrations.flat_trainers", tmp_path, ranks=2)
    assert done.stdout.count("checked") == 2


def test_what_would_not_be_align_sam_is_refused(tmp_path):
    model = tiny.model()
    with pytest.raises(ValueError, match="a step has 4"):
        trainer(tmp_path, per_device_train_batch_size=4)
    with pytest.raises(ValueError, match="the plain optimizer"):
        trainer(tmp_path, model=model, optimizer=AlignSAM(torch.optim.SGD(model.parameters(), 1)))
    with pytest.raises(ValueError, match="whole gradients"):
        trainer(tmp_path, model=model, optimizer=SpectralAdafactor(model))
    packed = {"input_ids": torch.zeros(1, 9), "cu_seq_lens_q": torch.tensor([0, 4, 9])}
    with pytest.raises(ValueError, match="such as a packed one"):
        trainer(tmp_path).split_batches([packed])
