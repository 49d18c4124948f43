"""The documented home of the callback for Hugging Face's Trainer."""

from ..integrations.huggingface import ReportCallback

__all__ = ["ReportCallback"]
