"""`hpdaemon serve`: this process becomes the keeper, and runs the same with `--daemon` as its child."""

import os
import sys


def main(argv: list[str]) -> int:
    if argv[-2:-1] == ["--daemon"] or {"--check", "--help", "-h"} & {*argv}:
        from .serve_daemon import main as run_daemon

        return run_daemon(argv)
    from ..keeper.server import KeeperServer  # and nothing else: it is to stay small

    program = [] if any(word.startswith("--program") for word in argv) else ["--program", sys.argv[0]]
    return KeeperServer([*this_build(), "serve", *argv, *program, "--daemon"]).run()


def this_build() -> list[str]:
    """The command that runs this very code, wherever the link that it was started by points later."""
    if is_module(sys.argv[0]):
        return [sys.executable, "-m", "hpdaemon"]
    return [sys.executable, os.path.realpath(sys.argv[0])]


def is_module(program: str) -> bool:
    return os.path.basename(program) in ("__main__.py", "-c")
