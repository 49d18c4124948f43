"""Split a rank's output into lines, in bounded memory."""

MAX_LINE_BYTES = 16 * 1024  # journald splits longer lines too


class Splitter:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that this data completes, long ones in pieces. With no data, the unfinished one."""
        if not data:
            last, self._partial = self._partial, b""
            return [last] if last else []
        *lines, rest = (self._partial + data).split(b"\n")
        whole = (len(rest) - 1) // MAX_LINE_BYTES * MAX_LINE_BYTES if rest else 0
        lines += [rest[:whole]] if whole else []
        self._partial = rest[whole:]
        if max(map(len, lines), default=0) <= MAX_LINE_BYTES:
            return lines
        return [
            line[at : at + MAX_LINE_BYTES]
            for line in lines
            for at in range(0, len(line) or 1, MAX_LINE_BYTES)
        ]
