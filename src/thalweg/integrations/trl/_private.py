"""Every private part of TRL that thalweg uses. ``tests/test_private.py`` reports any change."""

from collections.abc import Callable
from typing import Any

from trl import DPOTrainer

# Without these overrides the safety labels would be ignored, so a TRL that lacks one is refused.
OVERRIDDEN = ("_prepare_dataset", "_set_signature_columns_if_needed")


class PreparingDPOTrainer(DPOTrainer):
    """A ``DPOTrainer`` whose subclass can customise tokenization and keep extra columns.

    The subclass writes ``_prepare_pairs(dataset, tokenize, args, name)``, where ``tokenize`` is
    TRL's own preparation, and names its columns in ``_extra_columns``.
    """

    _extra_columns: tuple[str, ...] = ()
    _prepare_pairs: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [name for name in OVERRIDDEN if name not in vars(DPOTrainer)]:
            raise ImportError(f"This TRL's DPOTrainer has no {missing[0]}. Upgrade thalweg.")
        super().__init__(*args, **kwargs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Any:
        stock = super()._prepare_dataset
        return self._prepare_pairs(
            dataset,
            lambda rows: stock(rows, processing_class, args, dataset_name),
            args,
            dataset_name,
        )

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        columns = self._signature_columns
        columns += [name for name in self._extra_columns if name not in columns]
