"""`python -m lab.remote BACKEND ARGUMENTS...` becomes that backend's worker on this machine.

The agent starts it, since only the lab that is installed on a host knows that host's environment.
"""

import os
import sys

from lab import backends

_FRAMEWORK = "--option=framework="

said = [word.removeprefix(_FRAMEWORK) for word in sys.argv if word.startswith(_FRAMEWORK)]
launch = backends.launch(backends.resolve(sys.argv[1], said[-1] if said else None), sys.argv[2:])
os.execve(launch.argv[0], list(launch.argv), launch.env or os.environ)
