"""Hand what a training framework has logged to `hpdaemon.report`."""

from collections.abc import Mapping
from itertools import islice

from ..runtime import report
from ..runtime.reports import MAX_NAMES, is_scalar


def forward(logged: Mapping[str, object]) -> None:
    """Frameworks log texts and tables too, and any number of values: none of that may stop a job."""
    scalars = ((name, value) for name, value in logged.items() if is_scalar(value))
    while values := dict(islice(scalars, MAX_NAMES)):
        report(values)
