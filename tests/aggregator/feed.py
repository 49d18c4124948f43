"""Hand messages to an aggregator as its broker would."""

import json
from collections import Counter

from hpdaemon.protocol.topics import node_topic


class Feed:
    def __init__(self, receiver):
        self.receiver = receiver
        self._sent = Counter()

    def events(self, events, stream="s"):
        """Each node's events in order, node after node."""
        by_node = {}
        for each in events:
            by_node.setdefault(each["node"], []).append(each)
        for node, own in by_node.items():
            for start in range(0, len(own), 1000):
                batch = {
                    "stream": stream,
                    "first_seq": self._sent[node, stream] + 1,
                    "events": own[start : start + 1000],
                }
                self._sent[node, stream] += len(batch["events"])
                self.receiver.receive(node_topic(node, "events"), json.dumps(batch).encode(), False)
        self.receiver.commit()

    def status(self, node, status, *, retained=False):
        self.receiver.receive(node_topic(node, "status"), json.dumps(status).encode(), retained)
        self.receiver.commit()
