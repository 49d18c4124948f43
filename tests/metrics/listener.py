"""The daemon's end of a rank's event file, in the rank's own process."""

import contextlib
import json
import os
import tempfile

import hpdaemon.runtime
from hpdaemon.protocol import rank as shared


@contextlib.contextmanager
def listening():
    """Supervise this process. Gives a function that returns the reports sent since its last call."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        page = shared.map_page(descriptor := shared.create_page(f"{folder}/page"))
        os.close(descriptor)
        lines = stack.enter_context(open(f"{folder}/page{shared.EVENTS_SUFFIX}", "w+b"))
        runtime = hpdaemon.runtime.Runtime(
            {shared.SOCKET_VARIABLE: f"{folder}/socket", shared.PAGE_VARIABLE: f"{folder}/page"}
        )
        stack.callback(setattr, hpdaemon.runtime, "_runtime", hpdaemon.runtime._runtime)
        hpdaemon.runtime._runtime = runtime

        def reports():
            events = [json.loads(line) for line in lines.readlines()]
            page[shared.EVENTS_READ] = lines.tell()
            return [
                {"step": event["step"], **event["fields"]}
                for event in events
                if event["event"] == "metrics" and "step_time_s" not in event["fields"]["values"]
            ]

        yield reports
