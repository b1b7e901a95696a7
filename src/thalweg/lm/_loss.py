"""The next-token loss of a causal language model, in little more memory than its weights."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thalweg._checks import check_integer
from thalweg._torch import refuse_voting_under, send
from thalweg.errors import InputError
from thalweg.lm._head import LogitTransform
from thalweg.lm._kernels._chooser import fast_kernels
from thalweg.lm._lookup import sparse_embeddings
from thalweg.lm._packing import Pack, attending_by_row
from thalweg.lm._padding import Padding, skipping
from thalweg.lm._passes import IGNORED, labelled_places, model_checkpointing_off, tiled_forward
from thalweg.lm._probe import support_of
from thalweg.lm._probe_batching import batching_of
from thalweg.lm._products import float32_compute
from thalweg.lm._recompute import MicroBatches, recomputing


def causal_lm_loss(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    num_items: float | Tensor | None = None,
    position_ids: Tensor | None = None,
    keep_layers: int = 1,
    keep_logits: bool = False,
    micro_batch_size: int | None = None,
    pack: bool = False,
    bf16_products: bool = False,
) -> Tensor:
    """Return Hugging Face's causal language-model loss, without materialising the logits.

    ``loss = sum over t of -log p(labels[t + 1] | input_ids[: t + 1]) / num_items``

    The layers use gradient checkpointing, whether or not it is enabled on the model. On a CPU, bf16
    and fp16 weights are upcast to float32 for computation, and the linear layers skip the positions
    after a sequence's last trained token. If ``SpectralAdafactor`` or a sign optimizer trains the
    vocabulary matrix, its gradient goes straight to that optimizer and ``.grad`` stays None. With
    any other optimizer, and under FSDP2, every ``.grad`` is filled as usual.

    For a model on a GPU, leave the batch on the CPU. It is then copied over without a host-device
    synchronisation, whereas a batch that is already on the GPU must be read back.

    At first use, each optimisation is checked against the model's standard forward pass on a few
    tokens. If one would change the result, the standard code runs instead, with a warning.

    Args:
        model: A ``transformers`` causal language model; it may be wrapped by peft or by DDP, or
            sharded with FSDP2's ``fully_shard``.
        input_ids: The token ids, of shape ``(batch size, sequence length)``.
        labels: The labels, of the same shape and not shifted. -100 marks a position that is not
            trained.
        attention_mask: As for the model. Padding on the right needs none.
        num_items: The divisor. None means the number of trained tokens. For gradient accumulation,
            pass their number in the whole optimizer step.
        position_ids: As for the model, such as for packed rows.
        keep_layers: How many of the top layers keep their activations and skip gradient
            checkpointing. It trades memory for time, and does not change the result.
        keep_logits: Keep the logits until the head's own gradient is formed. That takes their
            memory, and saves computing them a second time.
        micro_batch_size: How many sequences a checkpointed layer processes at once. Each layer
            processes all micro-batches before the next layer begins, so its gradient is complete in
            one backward pass. This gives gradient accumulation to optimizers that update during the
            backward pass. Only each layer's input is stored for the whole batch.
        pack: Pack the sequences into one, without padding, if a check shows that the model keeps
            them separate. A prefix that they share is computed once. It applies only without
            ``attention_mask`` and ``position_ids``.
        bf16_products: On a CPU, run matrix products in bf16 without upcasting. That is faster if
            the processor has AVX512-BF16, AMX or Arm's bf16, and many times slower otherwise.

    Returns:
        A scalar, which is 0 if no position is trained.

    Raises:
        ValueError: If the shapes differ, or a label lies outside the vocabulary.
        TypeError: If the model is not a causal language model, or is wrapped in a way that would
            lose gradients.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2)).eval()
        >>> ids = torch.tensor([[5, 9, 2, 7]])
        >>> torch.allclose(causal_lm_loss(model, ids, ids), model(ids, labels=ids).loss)
        True
    """
    inputs = _given(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids)
    speed = _PassOptions(keep_layers, keep_logits, micro_batch_size, pack, bf16_products)
    with _lean_pass(model, inputs, labels, speed) as (targets, tiled, stock):
        count = (targets != IGNORED).sum()
        if tiled is not None:
            total = tiled().sum()
        else:
            out = stock(labels=labels)
            total = out.loss * count if count else out.logits[:, :0].sum().float()
    divisor = send(torch.as_tensor(count if num_items is None else num_items), total.device)
    return total / torch.where(divisor == 0, 1, divisor).reshape(())


def causal_lm_logps(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    keep_layers: int = 1,
    keep_logits: bool = False,
    micro_batch_size: int | None = None,
    pack: bool = False,
    bf16_products: bool = False,
) -> Tensor:
    """Return each sequence's log-probability of its labelled tokens, without the full logits.

    It uses the same optimisations and arguments as :func:`causal_lm_loss`. The result has the shape
    ``(batch size,)``, is at least float32, and includes no auxiliary loss.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2)).eval()
        >>> ids = torch.tensor([[5, 9, 2, 7]])
        >>> torch.allclose(causal_lm_logps(model, ids, ids), -3 * model(ids, labels=ids).loss)
        True
    """
    inputs = _given(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids)
    speed = _PassOptions(keep_layers, keep_logits, micro_batch_size, pack, bf16_products)
    with _lean_pass(model, inputs, labels, speed) as (targets, tiled, stock):
        places, tokens = labelled_places(targets)
        if tiled is not None:
            losses = tiled()
        else:
            # Prompt tuning puts positions of its own in front.
            logits = stock().logits[:, -labels.shape[1] :].flatten(0, 1)
            logits = logits.index_select(0, send(places, logits.device))
            precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
            tokens = send(tokens, logits.device)
            losses = nn.functional.cross_entropy(precise, tokens, reduction="none")
    spread = losses.new_zeros(targets.numel()).scatter(0, send(places, losses.device), losses)
    return -spread.view(targets.shape).sum(dim=1)


def _given(**inputs: Tensor | None) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if value is not None}


@dataclass(frozen=True)
class _PassOptions:
    """The options that change a pass's time and memory, and its result by rounding at most."""

    keep_layers: int
    keep_logits: bool
    micro_batch_size: int | None
    pack: bool
    bf16_products: bool

    def __post_init__(self) -> None:
        check_integer("keep_layers", self.keep_layers, least=0)
        if self.micro_batch_size is not None:
            check_integer("micro_batch_size", self.micro_batch_size, least=1)


@contextlib.contextmanager
def _lean_pass(
    model: nn.Module, inputs: dict[str, Tensor], labels: Tensor, speed: _PassOptions
) -> Iterator[tuple[Tensor, Callable[[], Tensor] | None, Callable[..., Any]]]:
    """Apply the optimisations that a model supports, for the duration of the context.

    It yields the targets on the CPU, a function for the tiled loss (None if the model needs its own
    loss), and a function for the model's own forward pass.
    """
    core = _unwrap(model)
    head, table, ids = (
        core.get_output_embeddings(),
        core.get_input_embeddings(),
        inputs["input_ids"],
    )
    device = table.weight.device if ids.is_cpu else ids.device
    targets = _shift(ids, labels.cpu(), getattr(head, "out_features", None))
    support, tiled = support_of(core), None
    pack, pieces = _arrange(core, inputs, targets, speed)
    padding = None if pack or device.type != "cpu" else Padding.of(targets)
    native = speed.bf16_products and table.weight.dtype == torch.bfloat16
    given = _sent(pack.inputs if pack else inputs, device)

    def stock(**more: Tensor) -> Any:
        return model(
            **given, **_sent(more, device), use_cache=not support.cacheless, return_dict=True
        )

    @contextlib.contextmanager
    def swaps(part: nn.Module, piece: int | None = None) -> Iterator[None]:
        """Apply the patches that a checkpointed layer needs again, for one micro-batch or all."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(model_checkpointing_off(part))
            if support.float32 and not native:
                stack.enter_context(float32_compute(core))
            if support.tiled:
                stack.enter_context(fast_kernels(part))
            if padding:
                stack.enter_context(skipping(part, padding, support.positionwise))
            if pack:
                groups = pack.groups if piece is None else [pack.groups[piece]]
                stack.enter_context(attending_by_row(core, groups))
            yield

    def switch(piece: int) -> contextlib.AbstractContextManager[Any]:
        return attending_by_row(core, [pack.groups[piece]]) if pack else contextlib.nullcontext()

    with contextlib.ExitStack() as stack:
        stack.enter_context(swaps(core))
        if support.cacheless:
            stack.enter_context(recomputing(core, speed.keep_layers, swaps, pieces, switch))
        if support.tiled:
            stack.enter_context(sparse_embeddings(core))
            transform = LogitTransform.from_config(core.config)
            rest = (given, pack.targets if pack else targets, speed.keep_logits)
            tiled = functools.partial(tiled_forward, model, head, transform, *rest)
        yield targets, tiled, stock


def _sent(inputs: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: send(value, device) if value.is_cpu else value for name, value in inputs.items()}


def _arrange(
    core: Any, inputs: dict[str, Tensor], targets: Tensor, speed: _PassOptions
) -> tuple[Pack | None, MicroBatches | None]:
    """Return the batch's packing and its micro-batches, where requested and supported."""
    rows, length = targets.shape
    size = min(rows, speed.micro_batch_size or rows)
    if not speed.pack and size == rows:
        return None, None
    allowed = batching_of(core)
    if size < rows and not allowed.micro_batches:
        message = f"{type(core).__name__} cannot be split into micro-batches, so it runs all rows."
        warnings.warn(message, stacklevel=5)
        size = rows
    packs = speed.pack and len(inputs) == 1 and length <= allowed.longest_packed_row
    if packs and (pack := Pack.of(inputs["input_ids"], targets, size)):
        several = len(pack.groups) > 1
        return pack, MicroBatches(list(map(len, pack.groups)), packed=True) if several else None
    if size == rows:
        return None, None
    sizes = [min(size, rows - start) for start in range(0, rows, size)]
    return None, MicroBatches(sizes, packed=False, whole=allowed.whole)


def _unwrap(model: Any) -> Any:
    if isinstance(model, nn.DataParallel):
        raise TypeError("nn.DataParallel is not supported: start one process per GPU instead.")
    if isinstance(model, DistributedDataParallel):
        refuse_voting_under(model)
        model = model.module
    config = getattr(model, "config", None)
    if not hasattr(model, "get_output_embeddings") or getattr(config, "is_encoder_decoder", True):
        raise TypeError(f"Need a transformers causal language model, got {type(model).__name__}.")
    return model


def _shift(input_ids: Tensor, labels: Tensor, vocabulary: int | None) -> Tensor:
    """Return the token that each position must predict."""
    if input_ids.ndim != 2 or labels.shape != input_ids.shape:
        raise InputError(
            "input_ids and labels must both have the shape (rows, length), got "
            f"{tuple(input_ids.shape)} and {tuple(labels.shape)}."
        )
    targets = nn.functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
    if vocabulary is not None:
        wrong = targets[(targets != IGNORED) & ((targets < 0) | (targets >= vocabulary))]
        if len(wrong):
            raise InputError(
                f"labels must be {IGNORED} or from 0 to {vocabulary - 1}, got {int(wrong[0])}."
            )
    return targets
