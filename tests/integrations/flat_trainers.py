"""``AlignSAMMixin`` in ``Trainer`` and its plain reference. Run on two ranks, it checks DDP."""

import sys

import torch
from transformers import Trainer, TrainingArguments

from tests import tiny
from thalweg.integrations.transformers import AlignSAMMixin

ROWS = tiny.batch(rows=30, length=6)
ROWS["labels"][::3, :3] = -100


class FlatTrainer(AlignSAMMixin, Trainer):
    pass


def trainer(folder, kind=FlatTrainer, model=None, optimizer=None, **options):
    model = model or tiny.model(layers=1)
    rows = [{name: tensor[n].cpu() for name, tensor in ROWS.items()} for n in range(30)]
    settings = {"max_steps": 3, "per_device_train_batch_size": 10, "max_grad_norm": 0.5}
    settings |= {"lr_scheduler_type": "constant", "save_strategy": "no", "report_to": []}
    settings |= {"use_cpu": tiny.DEVICE.type == "cpu", "disable_tqdm": True}
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    arguments = TrainingArguments(folder, **settings | options)
    made = kind(model, arguments, train_dataset=rows, optimizers=(optimizer, None), rho=0.3)
    made._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    return made


def reference(ranks=1):
    """Three steps of ten rows, by the formula. Each rank finds a worse point of its own."""
    model = tiny.model(layers=1)
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, 0.5, momentum=0.9)

    def gradient(rows):
        batch = {name: tensor[rows] for name, tensor in ROWS.items()}
        found = torch.autograd.grad(model(**batch, num_items_in_batch=1).loss, weights)
        return torch.nn.utils.parameters_to_vector(found)

    for step in torch.arange(30).view(3, ranks, -1):
        start, total = torch.nn.utils.parameters_to_vector(weights).detach(), 0
        main, auxiliary = step.tensor_split([step.shape[1] * 4 // 5], dim=1)
        for mine, other in zip(main, auxiliary, strict=True):
            g, a = gradient(mine), gradient(other)
            torch.nn.utils.vector_to_parameters(
                start + 0.3 * (2 * g / g.norm() - a / a.norm()), weights
            )
            total += gradient(mine) / (ROWS["labels"][main.flatten(), 1:] != -100).sum()
            torch.nn.utils.vector_to_parameters(start.clone(), weights)
        for weight, part in zip(weights, total.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
    return tiny.weights(model)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    made = trainer(sys.argv[1], per_device_train_batch_size=5, ddp_backend="gloo")
    made.train()
    torch.testing.assert_close(tiny.weights(made.model), reference(2))
    torch.distributed.barrier()
    print("checked", flush=True)
    torch.distributed.destroy_process_group()
