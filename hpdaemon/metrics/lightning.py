"""The documented home of the callback for Lightning's Trainer."""

from ..integrations.lightning import ReportCallback

__all__ = ["ReportCallback"]
