"""The loggers that scripts use: structlog's kind, and the standard library's."""
