"""thalweg inside ``transformers.Trainer`` and its subclasses."""

from thalweg._checks import import_extra

import_extra("accelerate", extra="trainer", purpose="transformers.Trainer")

from thalweg.integrations.transformers._align_sam import AlignSAMMixin  # noqa: E402
from thalweg.integrations.transformers._lean import LeanLossMixin  # noqa: E402
from thalweg.integrations.transformers._plan import PlanMixin  # noqa: E402

__all__ = ["AlignSAMMixin", "LeanLossMixin", "PlanMixin"]
