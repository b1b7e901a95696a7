"""The model that the check of MLES may ask, if the user names one and a cap."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._checks import check_number
from thalweg.policy.internal import connect
from thalweg.verify._paper import NotTestedError

_PREFIX = "THALWEG_MLES_"
_NEEDED = ("PROVIDER", "MODEL", "PRICE", "MAX_SPEND")
_OPTIONAL = ("BASE_URL", "DIR", "MAX_TOKENS", "REASONING_EFFORT")
HOW = (
    f"Needs a strong multimodal model, and money. Set {_PREFIX}PROVIDER (openai or anthropic), "
    f'{_PREFIX}MODEL, {_PREFIX}PRICE ("IN OUT" per million tokens), {_PREFIX}MAX_SPEND and the '
    "provider's key."
)


@dataclass(frozen=True)
class Endpoint:
    """A proposer, the spending cap on all of the check's calls, and the folder of its replies."""

    proposer: Any
    cap: float
    folder: Path


def find_endpoint() -> Endpoint:
    """Return the endpoint that the environment names, or raise :class:`NotTestedError`."""
    given = {name: os.environ.get(_PREFIX + name) for name in (*_NEEDED, *_OPTIONAL)}
    if missing := [_PREFIX + name for name in _NEEDED if not given[name]]:
        raise NotTestedError(
            f"{HOW} {missing[0]} is not set." if len(missing) < len(_NEEDED) else HOW
        )
    provider, model, prices, cap = (str(given[name]) for name in _NEEDED)
    try:
        price = [float(word) for word in prices.split()]
        check_number(f"{_PREFIX}MAX_SPEND", float(cap))
        limit = int(given["MAX_TOKENS"]) if given["MAX_TOKENS"] else None
        options = {"max_tokens": limit, "reasoning_effort": given["REASONING_EFFORT"] or None}
        proposer = connect(provider, model, given["BASE_URL"], price=price, **options)
    except ValueError as error:
        raise NotTestedError(f"{str(error).rstrip('.')}. {HOW}") from error
    # A folder for each model, or one model's replies would pass for another's.
    name = re.sub(r"[^\w.-]", "_", f"{provider}-{model}")
    return Endpoint(proposer, float(cap), Path(given["DIR"] or "runs/verify-mles", name))
