"""`oplab`, and `python -m lab`."""

import sys

from npu_runner.core.search_path import leave_out_current_folder


def main() -> int:
    leave_out_current_folder()
    from lab import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
