"""The first code to run on a host. `oplab` sends its source, then the bundle that it starts.

It is also the `__main__.py` of a packed archive. Any Python 3 can run it far enough to say what is
lacking, so it uses no later syntax and imports the runner late.
"""

import os
import sys


def leave_out_current_folder() -> None:
    if sys.version_info >= (3, 9):  # noqa: UP036
        from npu_runner.core import search_path

        search_path.leave_out_current_folder()


def check_python() -> None:
    import importlib.util

    if sys.version_info < (3, 9):  # noqa: UP036
        version = sys.version.split()[0]
        sys.exit(sys.executable + " is Python " + version + "; the runner needs 3.9 or later")
    if importlib.util.find_spec("numpy") is None:
        sys.exit(sys.executable + " has no NumPy; use the Python that has PyTorch")


def start_agent() -> int:
    # `python -c` adds the current folder. The runner, which would leave it out, is not here yet.
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry not in ("", os.getcwd())]
    import json

    check_python()
    request = json.loads(sys.stdin.buffer.readline())
    source = sys.stdin.buffer.read(request["bytes"])
    if len(source) != request["bytes"]:
        return 1
    folder = os.path.join(os.path.expanduser("~"), os.path.expanduser(request["folder"]))
    bundle = os.path.join(folder, request["name"])
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(bundle + str(os.getpid()), "wb") as file:
            file.write(source)
        os.replace(file.name, bundle)
    except OSError as error:
        sys.exit("cannot write to " + folder + ": " + str(error.strerror) + "; see --host-dir")
    sys.path[:] = [bundle] + path  # noqa: RUF005
    leave_out_current_folder()
    from npu_runner.core.remote import agent

    return agent.main(folder, bundle)


def start_packed() -> int:
    leave_out_current_folder()
    check_python()
    from npu_runner.core.remote import packed

    return packed.main(os.path.abspath(sys.path[0]), sys.argv[1:])


if __name__ == "__main__":
    sys.exit(start_agent() if sys.argv[0] == "-c" else start_packed())
