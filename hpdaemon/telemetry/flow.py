"""Flow control: when to send a batch, ask for an acknowledgement, or resend. No I/O and no clock."""

from collections import deque

from ..protocol.delivery import Ack, Position

WINDOW = 8
ASK_AFTER_S = 1.0
GONE_AFTER_S = 5.0
MAX_FAILED_RESENDS = 4


class Flow:
    """Only an aggregator can cause a resend, so without one, subscribers see no repeats."""

    def __init__(self, daemon: str) -> None:
        self._daemon = daemon
        self._passes = 0
        self._in_flight: deque[Position] = deque()
        self._heard: float | None = None
        self._asked = 0.0
        self._waiting_since: float | None = None
        self._resends = 0

    @property
    def attempt(self) -> str:
        return f"{self._daemon}.{self._passes}"

    @property
    def aggregator_present(self) -> bool:
        return self._heard is not None

    @property
    def may_send(self) -> bool:
        """An aggregator, if there is one, sets the pace, so that a fleet's backlog cannot overload it."""
        return not self.aggregator_present or len(self._in_flight) < WINDOW

    @property
    def stuck(self) -> bool:
        """Whether the aggregator hears this node's status, but never gets its events."""
        return self._resends >= MAX_FAILED_RESENDS

    def sent(self, end: Position, now: float) -> None:
        if self.aggregator_present:
            if not self._in_flight:
                self._asked = now  # a batch asks for an acknowledgement too
            self._in_flight.append(end)

    def heard(self, ack: Ack, now: float, *, news: bool) -> bool:
        """Take an acknowledgement, maybe for another daemon of this node. Returns whether to rewind."""
        self._heard, self._waiting_since = now, None
        if news:
            self._resends, self._asked = 0, now
        self._in_flight = deque(
            end for end in self._in_flight if end.stream != ack.stream or end.seq > ack.seq
        )
        if ack.resend != self.attempt:
            return False
        self._passes += 1
        self._resends += 1
        self._in_flight.clear()
        return True

    def settled(self) -> None:
        """Everything that was sent has been acknowledged or shed."""
        self._in_flight.clear()

    def should_ask(self, now: float) -> bool:
        """Call while events await an answer. True if it is time to ask the aggregator how far it is."""
        if not self.aggregator_present or now - self._asked < ASK_AFTER_S * (10 if self.stuck else 1):
            return False
        if self._waiting_since is None:
            self._waiting_since = now
        elif now - self._waiting_since >= GONE_AFTER_S:
            self.reset()
            return False
        self._asked = now
        return True

    def reset(self) -> None:
        """Treat the aggregator as absent until its next acknowledgement."""
        self._heard = self._waiting_since = None
        self._in_flight.clear()
