"""Which code this process runs: builds of one version differ too."""

import functools
import os
import zlib

from . import __version__


@functools.cache
def build() -> str:
    """The version, and a checksum of the source. Call it as the process starts, before any upgrade."""
    checksum = 0
    for folder, inner, names in os.walk(os.path.dirname(__file__)):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb") as file:
                    checksum = zlib.crc32(file.read(), checksum)
    return f"{__version__}+{checksum:08x}"
