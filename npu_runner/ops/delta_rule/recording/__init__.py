"""How a recording finds the delta rule: Ascend's ops, and the functions of transformers and FLA."""

from npu_runner.ops.delta_rule.recording import ascend_calls, functions

READERS = {
    "npu_chunk_gated_delta_rule": ascend_calls.chunked,
    "npu_recurrent_gated_delta_rule": ascend_calls.recurrent,
    "npu_recurrent_gated_delta_rule_functional": ascend_calls.recurrent,
}
UNREAD, FOLLOWER = r"delta_rule|(^|_)kda($|_)", functions.FunctionFollower
