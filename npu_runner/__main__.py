import sys

from npu_runner.cli import main

sys.exit(main())
