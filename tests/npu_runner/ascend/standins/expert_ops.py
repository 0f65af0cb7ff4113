"""CPU kernels behind the schemas of torch_npu's expert layer, with their documented limits."""

import torch
from scores import HALVES, LAUNCHES, check, register, unwritten


def _quantised(rows):
    scales = rows.float().abs().amax(1) / 127
    return (rows.float() / scales[:, None]).nan_to_num().round().to(torch.int8), scales


def init_routing(a):
    LAUNCHES.append("MoeInitRoutingV3")
    (first, stop), experts = a.active_expert_range, a.expert_idx.flatten()
    check(a.expert_idx.dtype == torch.int32 and len(a.expert_idx) == len(a.x), "expert_idx")
    check(experts.min() >= 0 and experts.max() < a.expert_num <= 10240, "ids within expert_num")
    check(0 <= first < stop <= a.expert_num and a.active_num == len(experts), "the active range")
    check(a.expert_tokens_num_flag and a.quant_mode in (-1, 1) and not a.row_idx_type, "modes")
    order = experts.argsort(stable=True)
    order = order[(experts[order] >= first) & (experts[order] < stop)]
    rows = unwritten((len(experts), a.x.shape[1]), torch.float32).to(a.x.dtype)
    rows[: len(order)] = a.x[order // a.expert_idx.shape[1]]
    places = torch.full_like(experts, -1).index_put((order,), torch.arange(len(order)).int())
    counts = torch.bincount(experts[order] - first, minlength=stop - first)
    rows, scales = _quantised(rows) if a.quant_mode == 1 else (rows, torch.empty(len(rows)))
    if a.scale is not None:
        check(a.quant_mode == -1 and a.scale.shape == (len(a.x),), "a scale for each token")
        scales[: len(order)] = a.scale[order // a.expert_idx.shape[1]]
    return rows, places, counts if a.expert_tokens_num_type else counts.cumsum(0), scales


def grouped_matmul(a):
    LAUNCHES.append("GroupedMatmul")
    (x,), (w,), sizes = a.x, a.weight, a.group_list
    check(a.group_type == 0 and a.split_item in (2, 3), "group_type and split_item")
    check(sizes.dtype == torch.int64 and len(sizes) == len(w) <= 1024, "group_list")
    sizes = sizes if a.group_list_type else sizes.diff(prepend=sizes.new_zeros(1))
    check(sizes.min() >= 0 and sizes.sum() <= len(x), "the groups must lie within x")
    dtype, real, by_row = x.dtype, w.double(), 1
    if x.dtype == torch.int8:
        # The schema takes a dtype as its number.
        dtype = {3: torch.int32, 5: torch.float16, 15: torch.bfloat16}[a.output_dtype]
        tied = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}.get(dtype)
        check(w.dtype == torch.int8 and (a.scale[0].dtype if a.scale else None) == tied, "scale")
        real = real * a.scale[0][:, None] if a.scale else real
        if a.per_token_scale:
            check(a.per_token_scale[0].dtype == torch.float32, "per_token_scale's dtype")
            by_row = a.per_token_scale[0].view(len(x), 1)
    elif w.dtype == torch.int8:
        check(a.antiquant_scale[0].dtype == a.antiquant_offset[0].dtype == dtype in HALVES, "scale")
        real = (real + a.antiquant_offset[0][:, None]) * a.antiquant_scale[0][:, None]
    else:
        check(w.dtype == dtype and not (a.scale or a.per_token_scale), "the weight's dtype")
    groups = torch.arange(len(w)).repeat_interleave(sizes)
    sums = torch.einsum("mk,mkn->mn", (x.double() * by_row)[: len(groups)], real[groups])
    if a.bias:
        check(a.bias[0].dtype == (dtype if dtype == torch.float16 else torch.float32), "bias")
        sums += a.bias[0][groups]
    return [torch.cat([sums, unwritten((len(x) - len(sums), w.shape[2]), sums.dtype)]).to(dtype)]


def _swiglu(gate, up):
    LAUNCHES.append("SwiGlu")
    return torch.nn.functional.silu(gate.float()) * up


def clipped_swiglu(a):
    x = a.x.float()
    gate, up = (x[:, ::2], x[:, 1::2]) if a.interleaved else x.chunk(2, 1)
    gate, up = gate.clamp(max=a.limit), up.clamp(-a.limit, a.limit)
    return (_swiglu(a.alpha * gate, up + a.bias) / a.alpha).to(a.x.dtype)


def dequant_swiglu_quant(a):
    check(a.x.dtype == torch.int32 and a.x.shape[1] % 128 == 0, "x's dtype and width")
    check(a.weight_scale.dtype == a.activation_scale.dtype == torch.float32, "the scales' dtype")
    check(a.group_index.dtype == torch.int64 and a.quant_mode == 1, "group_index and quant_mode")
    real, columns = (
        unwritten(a.x.shape, torch.float32),
        a.weight_scale.repeat_interleave(a.group_index, 0),
    )
    real[: len(columns)] = (a.x * a.activation_scale[:, None])[: len(columns)] * columns
    return _quantised(_swiglu(*real.chunk(2, 1)[:: 1 if a.activate_left else -1]))


def unpermute(a):
    LAUNCHES.append("MoeTokenUnpermute")
    check(a.sorted_indices.dtype == torch.int32 and a.sorted_indices.min() >= 0, "sorted_indices")
    rows = a.permuted_tokens[a.sorted_indices].view(*a.probs.shape, -1)
    return (rows.float() * a.probs[..., None]).sum(1).to(rows.dtype)


LIBRARY, OPS = torch.library.Library("npu", "IMPL"), torch.ops.npu
register(LIBRARY, OPS.npu_moe_init_routing_v2, init_routing)
register(LIBRARY, OPS.npu_grouped_matmul, grouped_matmul)
register(LIBRARY, OPS.npu_clipped_swiglu, clipped_swiglu)
register(LIBRARY, OPS.npu_dequant_swiglu_quant, dequant_swiglu_quant)
register(LIBRARY, OPS.npu_dynamic_quant, lambda a: _quantised(a.input))
register(LIBRARY, OPS.npu_moe_token_unpermute, unpermute, "AutogradCPU")
register(
    LIBRARY,
    OPS.npu_swiglu,
    lambda a: _swiglu(*a.input.chunk(2, 1)).to(a.input.dtype),
    "AutogradCPU",
)
