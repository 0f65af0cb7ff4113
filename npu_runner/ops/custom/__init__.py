"""A user's own op. Each case names its own arguments and results."""

from npu_runner.core.signature import Signature, parameter

CUSTOM_OP = "custom"
ATEN_OP = "op.aten"  # the parameter that names the op of a recorded case
BLIND_TO = "op.blind_to"  # the parameter that lists what the reference itself may have wrong
# The parameter that holds what calling the reference showed. Format 2 had another rule.
MEASURED = "op.measured"
CUSTOM = Signature(CUSTOM_OP, options=[parameter(MEASURED, "str", since=3)])
