"""The `hpdaemon` command, reading no state folder but HPD_STATE_DIR.

`run` also honours the system daemon's quarantine, and a quarantined node is one that needs checking.
"""

import runpy

from ..daemon import state_folder

if __name__ == "__main__":
    state_folder.system_folders = list
    runpy.run_module("hpdaemon", run_name="__main__")
