"""The names that thalweg's other packages import from this one. They are not public API."""

from thalweg.finetune._config_file import with_file
from thalweg.finetune._data._mixing import describe_source
from thalweg.finetune._output._record import describe_accuracy, describe_safe_answers
from thalweg.finetune._serve._chat import Chat
from thalweg.finetune._train._verdict import verdict

__all__ = [
    "Chat",
    "describe_accuracy",
    "describe_safe_answers",
    "describe_source",
    "verdict",
    "with_file",
]
