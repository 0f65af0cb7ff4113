"""One file with a JAX kernel and a PyTorch one, which no single environment here can import."""


def in_jax(q, k, v, causal=False):
    import jax

    return jax.nn.dot_product_attention(q, k, v, is_causal=causal)


def in_torch(q, k, v, causal=False):
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return sdpa(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
