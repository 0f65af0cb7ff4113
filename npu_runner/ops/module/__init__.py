"""One call of a module in a golden run. `npu_runner.signoff` makes these cases and their runs."""

from npu_runner.core.signature import Signature, parameter

MODULE_OP = "module_call"
CALL = "op.call"  # the parameter that says where the call stands in the model
MODULE = Signature(MODULE_OP, options=[parameter(CALL, "str", since=3)])
