"""Each case has an interpreter of its own, since a freeze holds for the whole process."""

import subprocess
import sys
import textwrap

import pytest

HEAD = """
import gc, threading, weakref

class Model:
    pass

def found():
    from hpdaemon.runtime.instances import instances_of
    return len(instances_of(Model))
"""
CASES = {
    "a global and an attribute, beside a newer one": """
        first, holder = Model(), type("Holder", (), {})()
        holder.models = {"ema": [Model()]}
        gc.freeze()
        newer = Model()
        assert found() == 3
    """,
    "a local, which can still be freed": """
        def main():
            model = Model()
            gc.freeze()
            assert found() == 1
            reference = weakref.ref(model)
            del model
            assert reference() is None
        main()
    """,
    "a local of another thread": """
        made, done = threading.Event(), threading.Event()
        def train():
            model = Model()
            made.set()
            done.wait()
        threading.Thread(target=train, daemon=True).start()
        made.wait()
        gc.freeze()
        assert found() == 1
    """,
    "the script keeps its locals()": """
        def main(rate=0.1):
            config = locals()
            gc.freeze()
            assert found() == 0
            assert config["rate"] == rate
        main()
    """,
    "no frozen garbage": """
        model = Model()
        model.cycle = model
        gc.freeze()
        del model
        assert found() == 0
    """,
    "what was frozen stays so, and nothing else is": """
        old = Model()
        gc.freeze()
        new = Model()
        assert found() == 2
        assert [each for each in gc.get_objects() if type(each) is Model] == [new]
    """,
    "a freeze after the fork server's": """
        from hpdaemon.runtime.instances import mark_start
        gc.freeze()
        mark_start()
        model = Model()
        assert found() == 1
        gc.freeze()
        assert found() == 1
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_instances_are_found_after_a_freeze(case):
    source = HEAD + textwrap.dedent(CASES[case])
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
