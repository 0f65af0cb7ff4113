import sys

from npu_runner.core.search_path import leave_out_current_folder

leave_out_current_folder()

from npu_runner.cli import main  # noqa: E402

sys.exit(main())
