"""Other right answers for lesson 02."""

import math

import torch
import torch.nn.functional as F


def flops_product_by_product(q_shape, k_shape, v_shape):
    scores = torch.Size((*q_shape[:-1], k_shape[-2]))
    o = torch.Size((*q_shape[:-1], v_shape[-1]))
    return scores.numel() * 2 * q_shape[-1] + o.numel() * 2 * k_shape[-2]


def flops_head_by_head(q_shape, k_shape, v_shape):
    if len(q_shape) > 2:
        return q_shape[0] * flops_head_by_head(q_shape[1:], k_shape[1:], v_shape[1:])
    return 2 * q_shape[0] * (math.prod(k_shape) + math.prod(v_shape))


def traffic_in_closed_form(n_q, n_k, d, d_v, size):
    return size * ((n_q + n_k) * (d + d_v) + 4 * n_q * n_k)


def traffic_kernel_by_kernel(n_q, n_k, d, d_v, size):
    square = n_q, n_k
    kernels = [(n_q, d), (n_k, d), square], [square, square], [square, (n_k, d_v), (n_q, d_v)]
    return sum(size * rows * columns for kernel in kernels for rows, columns in kernel)


def time_by_the_ridge(kernels, flops_rate, byte_rate):
    seconds = 0
    for flops, traffic in kernels:
        compute_bound = flops / traffic > flops_rate / byte_rate
        seconds += flops / flops_rate if compute_bound else traffic / byte_rate
    return seconds


def time_in_tensors(kernels, flops_rate, byte_rate):
    return (torch.tensor(kernels) / torch.tensor([flops_rate, byte_rate])).amax(1).sum()


def tile_by_formula(sram_bytes, d, size):
    linear = (3 * size + 4) * d
    return int((math.sqrt(linear**2 + 16 * sram_bytes) - linear) / 8) // 16 * 16


def tile_from_above(sram_bytes, d, size):
    for block in range(math.isqrt(sram_bytes) // 16 * 16, 0, -16):
        if sum([block * d * size] * 3 + [block * block * 4, block * d * 4]) <= sram_bytes:
            return block
    return 0


def plain(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def rows_into_a_buffer(q, k, v, block_q):
    o = q.new_empty(*q.shape[:-1], v.shape[-1])
    for i in reversed(range(0, q.shape[-2], block_q)):
        s = torch.einsum("...id,...jd->...ij", q[..., i : i + block_q, :], k) / q.shape[-1] ** 0.5
        e = (s - s.amax(-1, keepdim=True)).exp()
        p = e / e.sum(-1, keepdim=True)
        o[..., i : i + block_q, :] = p @ v
    return o


def rows_padded_head_by_head(q, k, v, block_q):
    if q.ndim > 2:
        heads = zip(q, k, v, strict=True)
        return torch.stack([rows_padded_head_by_head(*head, block_q) for head in heads])
    blocks = F.pad(q, (0, 0, 0, -len(q) % block_q)).split(block_q)
    return torch.cat([plain(block, k, v) for block in blocks])[: len(q)]


def traffic_by_simulation(kernels, nbytes, keep):
    total, maker, written = 0, {}, set(keep)
    for steps in kernels:
        on_chip = set()
        for name, inputs in steps:
            for needed in inputs:
                if needed not in on_chip:
                    total += nbytes[needed]
                    on_chip.add(needed)
                    written.add(needed)
            on_chip.add(name)
            maker[name] = steps
    return total + sum(nbytes[name] for name in written if name in maker)


def traffic_tensor_by_tensor(kernels, nbytes, keep):
    total = 0
    for name, size in nbytes.items():
        others = [dict(steps) for steps in kernels if name not in dict(steps)]
        reads = sum(any(name in inputs for inputs in steps.values()) for steps in others)
        is_made = len(others) < len(kernels)
        total += size * (reads + (is_made and (reads > 0 or name in keep)))
    return total


ANSWERS = {
    "attention_flops": [flops_product_by_product, flops_head_by_head],
    "naive_traffic": [traffic_in_closed_form, traffic_kernel_by_kernel],
    "roofline_time": [time_by_the_ridge, time_in_tensors],
    "largest_tile": [tile_by_formula, tile_from_above],
    "attention_by_rows": [rows_into_a_buffer, rows_padded_head_by_head],
    "program_traffic": [traffic_by_simulation, traffic_tensor_by_tensor],
}
