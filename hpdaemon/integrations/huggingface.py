"""A callback for Hugging Face's Trainer. Only this module imports transformers."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from .logged import forward


class ReportCallback(TrainerCallback):  # type: ignore[misc]
    """Reports every number that the Trainer logs."""

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, object] | None = None, **_: Any
    ) -> None:
        forward(logs or {})
