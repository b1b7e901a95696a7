"""Each private part of another library that thalweg uses. The one that has moved fails by name."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

import thalweg

ATTRIBUTES = [
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:_C._current_graph_task_id",
    "torch:_C._storage_Use_Count",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_disable_dynamo",
    *(f"torch:_foreach_{name}" for name in ("add_", "copy_", "lerp_", "mul_", "norm", "sign")),
    "torch:autograd._is_checkpoint_valid",
    "torch:cpu._is_avx512_bf16_supported",
    "torch:cuda._initialized",
    "torch:nn.Conv2d._conv_forward",
    "torch:nn.Module._apply",
    "torch:nn.Module._load_from_state_dict",
    "torch:nn.Module._version",
    "torch:nn.modules.batchnorm._BatchNorm",
    "torch:nn.parallel.DistributedDataParallel._active_ddp_module",
    "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "torch:ops.mkldnn._linear_pointwise",
    "torch:Tensor._base",
    "torch:Tensor._indices",
    "torch:Tensor._values",
    "torch:Tensor._version",
    "torch:UntypedStorage._cdata",
    "torch.utils._pytree:tree_leaves",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedModel._keep_in_fp32_modules",
    "transformers:PreTrainedModel._keep_in_fp32_modules_strict",
    "transformers:Trainer._track_num_input_tokens",
    "trl:DPOTrainer._prepare_dataset",
    "trl:DPOTrainer._set_signature_columns_if_needed",
    "lightning.pytorch.loops:_EvaluationLoop._is_sequential",
    "lightning.pytorch.plugins:Precision._after_closure",
]
# Attributes of instances and keys of checkpoints, each with the module that sets it.
SET_IN = {
    "_forward_pre_hooks": "torch.nn.modules.module",
    "_forward_pre_hooks_with_kwargs": "torch.nn.modules.module",
    "_state_dict_pre_hooks": "torch.nn.modules.module",
    "_load_state_dict_pre_hooks": "torch.nn.modules.module",
    "_is_replica": "torch.nn.modules.module",
    "_fsdp_flattened": "torch.distributed.fsdp._common_utils",
    "_attn_implementation_internal": "transformers.configuration_utils",
    "_weight_conversions": "transformers.core_model_loading",
    "_created_lr_scheduler": "transformers.trainer",
    "_signature_columns": "trl.trainer.dpo_trainer",
    "_accelerator_connector": "lightning.pytorch.trainer.trainer",
    "_combined_loader": "lightning.pytorch.loops.evaluation_loop",
    "_on_before_step": "lightning.pytorch.core.optimizer",
    "_on_after_step": "lightning.pytorch.core.optimizer",
    "_batches_that_stepped": "lightning.pytorch.loops.training_epoch_loop",
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_private_attribute_is_still_there(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("name", SET_IN)
def test_a_private_attribute_is_still_set(name):
    assert name in private_names(inspect.getsource(pkgutil.resolve_name(SET_IN[name])))


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    return {name for name in names if name.isidentifier() and name[0] == "_" != name[1:2]}


def test_all_that_the_private_modules_use_is_listed_here():
    listed = {part for name in ATTRIBUTES for part in name.replace(":", ".").split(".")}
    modules = list(Path(thalweg.__file__).parent.rglob("_private*.py"))
    used = set().union(*(private_names(path.read_text()) for path in modules))
    assert len(modules) == 4
    assert used - listed - set(SET_IN) == {"_extra_columns", "_prepare_pairs"}  # These are ours.
