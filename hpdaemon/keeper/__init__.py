"""The process that owns what must outlive a daemon. Standard library only, and it decides nothing."""
