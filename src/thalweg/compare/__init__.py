"""Fair comparison of training runs: equal tuning, fresh paired seeds, and a verdict."""

from thalweg.compare._arm_result import ArmResult
from thalweg.compare._compare import compare
from thalweg.compare._result import Comparison
from thalweg.compare._runs import Arm, Run

__all__ = ["Arm", "ArmResult", "Comparison", "Run", "compare"]
