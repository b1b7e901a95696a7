"""SafeDPO as a ``DPOTrainer``."""

import contextlib
import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sized
from importlib.util import find_spec
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from thalweg._torch import bare_if_voting
from thalweg.errors import InputError
from thalweg.integrations.trl._ordinary import ordinary_rows
from thalweg.integrations.trl._private import PreparingDPOTrainer
from thalweg.lm import causal_lm_logps
from thalweg.preference import safe_dpo_loss, safe_pairs
from thalweg.preference.internal import (
    DEFAULT_MARGIN,
    Census,
    check_options,
    describe_counts,
    judge_row,
)

LOG = logging.getLogger("thalweg.preference")
_FLAG = "rejected_safe"
_OURS = {_FLAG, "completion_mask", "ref_chosen_logps", "ref_rejected_logps"}
_EVERY_LAYER = 2**31
# This limit is in nats per token.
_MOST_DRIFT = 0.5


class SafeDPOTrainer(PreparingDPOTrainer):
    """TRL's ``DPOTrainer`` with :func:`thalweg.preference.safe_dpo_loss`.

    It takes an ordinary ``DPOConfig``, and data in a layout that
    :func:`thalweg.preference.safe_pairs` reads. Pairs are swapped and dropped before tokenization.
    It logs TRL's ``rewards/*`` and ``logps/*``. On pairs of a safe and an unsafe answer, it also
    logs ``safety/accuracy``, the fraction in which the safe answer has the higher reward, and
    ``safety/margin_met``, the fraction in which it leads by more than the margin.

    Both also rise while a model is being ruined, so it logs two more metrics, in nats per token
    against the reference model. ``safety/safe_logp_change`` is the change in log-probability of the
    chosen safe answers. ``safety/ordinary_drift`` is the drop in log-probability of plain answers
    to harmless questions, and the trainer warns once if it exceeds 0.5.

    Under ``torchrun``, a sign optimizer combines gradients by majority vote, and the DDP wrapper is
    bypassed.

    Args:
        margin: How far a safe answer's reward must exceed an unsafe answer's.

    Raises:
        ValueError: If a flag is missing or bad, no pair is left, or an option changes the loss in
            a way that the method does not define.
    """

    _extra_columns = (_FLAG,)

    def __init__(self, *args: Any, margin: float = DEFAULT_MARGIN, **kwargs: Any) -> None:
        check_options(1.0, margin)
        self.margin, self._chat, self._warned, self._tokens = margin, False, False, 0
        # Each metric's values since the last log, in training (True) and in evaluation.
        self._noted: dict[bool, dict[str, list[float]]] = {
            training: defaultdict(list) for training in (True, False)
        }
        super().__init__(*args, **kwargs)
        if {"image", "images"} & next(iter(self.train_dataset)).keys():
            raise InputError("SafeDPOTrainer does not take images.")
        self._ordinary: tuple[dict[str, Any], float] | None = None
        if not self._sharded:
            # This must run now: with precomputed reference log-probabilities, the untrained model
            # is the only reference.
            tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
            rows = ordinary_rows(tokenizer, chat=self._chat)
            batch = send_to_device(self.data_collator(rows), self.args.device)
            source = self.model if self.ref_model is None else self.ref_model
            with _evaluating(source):
                logps = torch.cat(self.compute_ref_log_probs(source, batch))
            self._ordinary = batch, float(logps.sum())
        self.data_collator: Any = functools.partial(_with_flags, self.data_collator)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the means of the metrics, and the drift on ordinary questions, to the log."""
        if self._ordinary is not None:
            batch, reference = self._ordinary
            with _evaluating(self.model), self.compute_loss_context_manager():
                total = float(self._logps(self.model, batch)[0].sum())
            drift = (reference - total) / int(batch["completion_mask"].sum())
            self._mode_metrics["safety/ordinary_drift"] = [drift]
            if drift > _MOST_DRIFT and not self._warned and self.args.process_index == 0:
                self._warned = True
                warnings.warn(
                    f"Plain answers to harmless questions have lost {drift:.2f} nats per token, so "
                    "the model may now refuse them, whatever safety/accuracy says. Lower the "
                    "learning rate, stop earlier, or add pairs with ordinary prompts.",
                    stacklevel=2,
                )
        # An evaluation's keys begin with its prefix, such as eval or eval_NAME.
        ends = [key.removesuffix("runtime") for key in logs if key.endswith("_runtime")]
        prefix = "" if self.model.training else min(ends, key=len, default="eval_")
        logs.update({prefix + name: fmean(values) for name, values in self._mode_metrics.items()})
        self._mode_metrics.clear()
        super().log(logs, start_time)

    def _prepare_pairs(
        self, dataset: Any, tokenize: Callable[[Any], Any], args: Any, dataset_name: str
    ) -> Any:
        """Swap and drop a data set's pairs, and return them tokenised."""
        _check_loss(args)
        speaks, sized = args.process_index == 0, isinstance(dataset, Sized)
        if speaks and sized:
            _report_pairs(dataset, dataset_name)
        if (first := next(iter(pairs := safe_pairs(dataset)), None)) is None:
            raise InputError(f"No pair of the {dataset_name} data has a safe answer.")
        self._chat = isinstance(first["chosen"], list)
        prepared = tokenize(pairs)
        if speaks and sized and (equal := sum(_ends_alike(row, args) for row in prepared)):
            warnings.warn(
                f"In {equal:,} pairs of the {dataset_name} data the answers are equal within "
                f"max_length {args.max_length}, so they teach nothing. Raise max_length.",
                stacklevel=2,
            )
        return prepared

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the reference's log-probabilities of the chosen and the rejected answers."""
        batch = {name: value for name, value in inputs.items() if name != _FLAG}
        return super().compute_ref_log_probs(self._scorer(model), batch)

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Return the batch's mean loss, and record its metrics."""
        model = bare_if_voting(model)
        if self.precompute_ref_logps:
            reference = inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]
        else:
            source = self.model if self.ref_model is None else self.ref_model
            reference = self.compute_ref_log_probs(source, inputs)
        whole, out = self._logps(model, inputs)
        logps = whole.chunk(2)
        safe = inputs[_FLAG]
        flags = {"chosen_safe": torch.ones_like(safe), "rejected_safe": safe}
        loss = safe_dpo_loss(
            logps[0], logps[1], *reference, **flags, beta=self.beta, margin=self.margin
        )
        tokens = inputs["completion_mask"][: len(safe)].sum(dim=1)
        self._note(torch.stack([*logps, *reference, safe, tokens], dim=1).detach(), inputs)
        if self.aux_loss_enabled:
            loss = loss + self.router_aux_loss_coef * out.aux_loss
            self._mode_metrics["aux_loss"].append(
                self.accelerator.gather(out.aux_loss).mean().item()
            )
        if not return_outputs:
            return loss
        with torch.no_grad():
            return loss, model(**_for_model(inputs))

    def _logps(self, model: Any, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return the log-probability of each row's answer, and the model's output."""
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
        routing = {"output_router_logits": True} if self.aux_loss_enabled else {}
        out = self._scorer(model)(
            **_for_model(inputs), **routing, labels=labels, fused_lm_head=True
        )
        return out.log_probs[:, 1 - labels.shape[1] :].sum(dim=1), out

    @property
    def _tensor_parallel(self) -> int:
        config = self.accelerator.parallelism_config
        return 1 if config is None else int(config.tp_size)

    @property
    def _sharded(self) -> bool:
        return bool(self.is_fsdp_enabled or self.is_deepspeed_enabled or self._tensor_parallel > 1)

    @property
    def _mode_metrics(self) -> dict[str, list[float]]:
        return self._noted[self.model.training]

    def _scorer(self, model: Any) -> Callable[..., Any]:
        """Return the model, or a cheaper substitute if TRL's head would score every position."""
        has_kernel = self.accelerator.device.type in ("cuda", "xpu") and find_spec("triton")
        if self._sharded or self.aux_loss_enabled or has_kernel:
            return model
        keep = 1 if self.args.gradient_checkpointing else _EVERY_LAYER

        def lean(labels: Tensor, fused_lm_head: bool, use_cache: bool, **batch: Any) -> Any:
            if batch.keys() - {"input_ids", "attention_mask", "position_ids"}:
                return model(**batch, labels=labels, fused_lm_head=True, use_cache=False)
            logps = causal_lm_logps(model, **batch, labels=labels, keep_layers=keep)
            return SimpleNamespace(log_probs=logps[:, None])

        return lean

    def _note(self, pairs: Tensor, inputs: dict[str, Any]) -> None:
        """Keep each pair's metrics for the next log."""
        metrics, pairs = self._mode_metrics, self.accelerator.gather_for_metrics(pairs).cpu()
        chosen, rejected, ref_chosen, ref_rejected, safe, length = pairs.unbind(dim=1)
        gain, other = self.beta * (chosen - ref_chosen), self.beta * (rejected - ref_rejected)
        found = {"rewards/chosen": gain, "rewards/rejected": other, "rewards/margins": gain - other}
        found |= {"rewards/accuracies": gain > other}
        found |= {"logps/chosen": chosen, "logps/rejected": rejected}
        found["safety/safe_logp_change"] = (chosen - ref_chosen) / length.clamp(min=1)
        if len(leads := (gain - other)[safe == 0]):
            found |= {"safety/accuracy": leads > 0, "safety/margin_met": leads > self.margin}
        for name, values in found.items():
            metrics[name].extend(values.float().tolist())
        if self.model.training:
            tokens = self.accelerator.gather(inputs["attention_mask"].sum()).sum().item()
            self._tokens += tokens // self._tensor_parallel
        metrics["num_tokens"] = [self._tokens]


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(training)


def _for_model(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _OURS} | {
        "use_cache": False
    }


def _with_flags(collate: Callable[..., Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {**collate(rows), _FLAG: torch.tensor([bool(row[_FLAG]) for row in rows])}


def _check_loss(args: Any) -> None:
    check_options(args.beta, 0.0)
    changes = {
        'a loss_type other than "sigmoid"': list(args.loss_type) != ["sigmoid"],
        "loss_weights": args.loss_weights not in (None, [1.0]),
        'an f_divergence_type other than "reverse_kl"': args.f_divergence_type != "reverse_kl",
        "ld_alpha": args.ld_alpha is not None,
        "use_weighting": args.use_weighting,
        "label_smoothing": args.label_smoothing,
    }
    for option, given in changes.items():
        if given:
            raise InputError(f"SafeDPO is not defined with {option}. Drop it from the DPOConfig.")


def _report_pairs(dataset: Any, name: str) -> None:
    census = Census()
    for index, row in enumerate(dataset):
        judged = judge_row(row, index)
        implied = judged.answers[0][:-1] if isinstance(judged.answers[0], list) else None
        census.add(row.get("prompt") or implied or None, judged)
    LOG.warning("Pairs of the %s data: %s.", name, describe_counts(census.counts))
    for sentence in census.concerns():
        warnings.warn(f"In the {name} data, {sentence}", stacklevel=2)


def _ends_alike(row: dict[str, Any], args: Any) -> bool:
    """Whether a tokenized pair's two sequences are identical after truncation."""
    limit = args.max_length
    kept = slice(-limit, None) if limit and args.truncation_mode == "keep_end" else slice(limit)
    first, second = ([*row["prompt_ids"], *row[side]] for side in ("chosen_ids", "rejected_ids"))
    return first[kept] == second[kept]
