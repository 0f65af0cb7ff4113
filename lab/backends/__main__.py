"""A backend's process: python -m lab.backends MODULE:FACTORY, then the worker's arguments."""

import os
import pkgutil
import sys
import threading
import time

from npu_runner import worker


def _end_with(parent: int) -> None:
    """A hung kernel must not hold its device after the command that started it is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _make(_: str, settings: worker.Settings) -> worker.Backend:
    return pkgutil.resolve_name(sys.argv[1])(settings)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    sys.exit(worker.main(_make, sys.argv[2:], "lab.backends"))
