"""A LightningModule with two heads, and the collapse probes on two ranks."""

import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import tiny
from tests.probes.two_passes import measures, sample
from thalweg.integrations.lightning import CollapseCallback
from thalweg.probes import CollapseProbe

CLASSES = [3, 2]
X, Y, _ = sample(CLASSES, count=60, width=5, missing=0.1)
X, Y = X.float().cpu(), Y.cpu()


class Tasks(lightning.LightningModule):
    def __init__(self, returns=lambda features, labels: {"features": features, "labels": labels}):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.returns = nn.Linear(5, 4), returns
        self.heads = nn.ModuleList(nn.Linear(4, count) for count in CLASSES)

    def training_step(self, batch):
        pairs = zip(self.heads, batch[1].T, strict=True)
        return sum(nn.functional.cross_entropy(head(self.body(batch[0])), y) for head, y in pairs)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.returns(self.body(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def wanted(self, count, suffix=""):
        weights = [head.weight for head in self.heads]
        found = measures(self.cpu().body(X[:count]).detach(), Y[:count], weights)
        return {key + suffix: value for key, value in found.items()}


def loader(count, batch=10, **options):
    return DataLoader(TensorDataset(X[:count], Y[:count]), batch, **options)


def watcher(**options):
    return CollapseCallback(CollapseProbe(CLASSES), **{"heads": lambda m: m.heads} | options)


def trainer_with(*callbacks, **options):
    settings = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger"), False)
    settings |= {"enable_checkpointing": False, "max_epochs": 2, "devices": 1}
    settings |= {"accelerator": tiny.DEVICE.type, "callbacks": list(callbacks)}
    return lightning.Trainer(**settings | options)


def assert_logged(trainer, wanted):
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    assert measured(logged) == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    assert {key.replace("/nc1", "/nc1_chance") for key in wanted} <= logged.keys()


def measured(found):
    return {key: value for key, value in found.items() if "_chance" not in key}


def ranks_are_merged_without_the_samplers_repeats():
    trainer = trainer_with(callback := watcher(), devices=2, strategy="ddp", accelerator="cpu")
    # The repeat ends a batch, is a batch, is absent, is in a wrapped sampler, and is dropped.
    loaders = [loader(33), loader(41), loader(40), loader(60, sampler=range(35))]
    loaders.append(loader(45, drop_last=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CollapseCallback|This probe|.*sync_dist")
        trainer.fit(module := Tasks(), loader(60), loaders)
        assert callback.probe.compute()["task0/nc1"] == pytest.approx(
            module.wanted(33)["task0/nc1"], rel=1e-4
        )
    parts = [module.wanted(n, f"/dataloader_idx_{i}") for i, n in enumerate((33, 41, 40, 35, 40))]
    assert_logged(trainer, {key: value for part in parts for key, value in part.items()})
    trainer.validate(module, loader(27), verbose=False)
    assert_logged(trainer, module.wanted(27))
    module.returns = lambda h, y: {"features": h.repeat(2, 1), "labels": y.repeat(2, 1)}
    with warnings.catch_warnings(record=True) as caught:
        trainer.validate(module, loader(27), verbose=False)
    assert any("counts a sample twice" in str(one.message) for one in caught) == dist.get_rank()


def probes_are_gathered_also_from_a_rank_with_no_samples(rank):
    heads = [head.weight for head in Tasks().heads]
    for cut in (0, 25):
        probe, own = CollapseProbe(CLASSES), slice(cut, None) if rank else slice(cut)
        probe.update(X[own, :4] + 1e3, Y[own])
        wanted = pytest.approx(measures(X[:, :4] + 1e3, Y, heads), rel=1e-5, abs=1e-9)
        for _ in range(2):
            assert probe.gathered().compute(heads, chance=False) == wanted
    with pytest.warns(UserWarning, match="samples of one rank"):
        alone = probe.compute()
    groups = [dist.new_group([one]) for one in range(2)]
    assert probe.gathered(process_group=groups[rank]).compute() == pytest.approx(alone)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    probes_are_gathered_also_from_a_rank_with_no_samples(dist.get_rank())
    ranks_are_merged_without_the_samplers_repeats()
    dist.barrier()
    print("checked", flush=True)
    dist.destroy_process_group()
