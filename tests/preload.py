"""What the server of tests/processes.py loads once, for all the processes that it forks."""

# ruff: noqa: F401

import gc

import lightning
import matplotlib.figure
import peft
import pytest
import trl.trainer.dpo_trainer
from transformers import LlamaForCausalLM, Trainer

from thalweg.finetune._model._quantised import import_bitsandbytes

import_bitsandbytes()
gc.freeze()
