"""A JAX port's process, which `oplab replay` starts. It takes the flags of the runner's replay."""

import argparse
import json
import sys
import traceback
from pathlib import Path

from lab.ports.replay import replay
from lab.ports.reporter import Refused
from npu_runner.core import loading
from npu_runner.core.sources import source_hash
from npu_runner.store import StoreError
from npu_runner.worker import Unavailable, one_line


def main() -> int:
    parser = argparse.ArgumentParser("python -m lab.ports")
    for name in ("store", "port", "--name", "--names", "--precision"):
        parser.add_argument(name)
    args = parser.parse_args()
    file, _, function = args.port.rpartition(":")
    names = json.loads(Path(args.names).read_bytes()) if args.names else None
    sys.dont_write_bytecode = True  # a cached .pyc misses an edit made within the same second
    try:
        path = Path(file).absolute()
        port = loading.from_file(path, function, "jax")
        versions = {"file": str(path), "source": source_hash(path)}
        replay(
            args.store, port, args.name, names=names, precision=args.precision, versions=versions
        )
    except (Unavailable, StoreError, Refused) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        own = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        where = f"{path.name}, line {own[-1].lineno}: " if own else ""
        print(f"error: {where}{one_line(error)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
