"""What an estimator stores: a seed for its fit, and a pickle that has a version."""

from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from thalweg._checks import check_version
from thalweg.errors import InputError


class VersionedEstimator(BaseEstimator):
    """A scikit-learn estimator whose pickle is refused by name if a later release wrote it.

    Attributes must be arrays and built-in values, so that a pickle names no other class of ours.
    """

    _FORMAT: ClassVar[int]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "version": self._FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), self._FORMAT, of=f"The pickled {type(self).__name__}")
        super().__setstate__({name: value for name, value in state.items() if name != "version"})


def draw_seed(random_state: Any) -> int:
    """Return one seed for a whole fit, from any ``random_state`` that scikit-learn takes."""
    try:
        return int(check_random_state(random_state).randint(2**31))
    except ValueError:
        raise InputError(
            "The seed (random_state) must be a whole number from 0 to 2**32 - 1, a RandomState or "
            f"None, got {random_state!r}."
        ) from None
