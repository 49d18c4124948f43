"""Apply the settings that a reloaded daemon leaves beside the rank's page."""

import json
from collections.abc import Callable
from typing import Any

from .. import runtime
from ..protocol import rank as shared
from ..runtime import Runtime


def follow(process: Runtime, page_path: str, apply_stress: Callable[[dict[str, Any]], None]) -> None:
    """They apply from the end of a step, after that step's stress round."""
    page, applied = process.page, 0

    def after_step(_: int) -> None:
        nonlocal applied
        if page[shared.SETUP_SERIAL] == applied:
            return
        applied = page[shared.SETUP_SERIAL]  # before the file is read, so that no change is lost
        try:
            with open(page_path + shared.SETUP_SUFFIX, "rb") as file:
                setup = json.load(file)
            process.count_steps(setup["metrics_interval"])
            apply_stress(setup["stress"])
        except Exception as error:
            loss = "Reloaded stress and metrics settings may not apply until the next generation"
            runtime.feature_off("reload", loss, f"{type(error).__name__}: {error}")

    process.after_step.append(after_step)
