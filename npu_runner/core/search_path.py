"""Only the command line names code to run, so nothing is imported from the current folder.

This runs before any other import, and so needs only what Python has loaded already.
"""

import os
import sys


def leave_out_current_folder() -> None:
    """For this process and its children, unless PYTHONPATH names the folder or it holds us.

    An empty entry of PYTHONPATH means that folder too, and CANN's set_env.sh leaves one.
    """
    named = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(named)
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    if not any(map(_is_current, [*named, ours])):
        sys.path[:] = [entry for entry in sys.path if not _is_current(entry)]


def _is_current(folder: str) -> bool:
    return not folder or (os.path.isdir(folder) and os.path.samefile(folder, os.curdir))
