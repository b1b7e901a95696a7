"""Batch size schedules: Seesaw's ramp, the late switch, and the sampler that runs them."""

from thalweg.batching._curve import Curve
from thalweg.batching._growth import growing_batch
from thalweg.batching._law import ScalingLaw
from thalweg.batching._plan import Plan
from thalweg.batching._sampler import PlanSampler
from thalweg.batching._seesaw import seesaw
from thalweg.batching._switch import late_switch

__all__ = ["Curve", "Plan", "PlanSampler", "ScalingLaw", "growing_batch", "late_switch", "seesaw"]
