"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.batching._advice import NEAR, Targets, advise_seesaw, advise_switch
from thalweg.batching._pilots import read_pilots
from thalweg.batching._plan import check_plan, digest, samples_seen, steady_sizes
from thalweg.batching._sampler import check_loader, count_passes, loss_weights
from thalweg.batching._scheduler import check_same_plan
from thalweg.batching._shapes import Shape
from thalweg.batching._shuffle import shuffled

__all__ = [
    "NEAR",
    "Shape",
    "Targets",
    "advise_seesaw",
    "advise_switch",
    "check_loader",
    "check_plan",
    "check_same_plan",
    "count_passes",
    "digest",
    "loss_weights",
    "read_pilots",
    "samples_seen",
    "shuffled",
    "steady_sizes",
]
