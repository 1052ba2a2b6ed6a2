"""Expert parallelism's numerics and layouts, worked out in one process with numpy alone."""

from dataclasses import dataclass

import numpy as np

f32 = np.float32
# Every magnitude that E4M3 has, in the order of their codes.
E4M3 = np.array(
    [m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)]
)[:127]


def to_float(bf16):
    return (bf16.astype(np.uint32) << 16).view(f32)


def to_bf16(values):
    bits = values.astype(f32).view(np.uint32)
    kept, dropped = bits >> 16, bits & 0xFFFF
    rounded = kept + ((dropped > 0x8000) | ((dropped == 0x8000) & (kept % 2 == 1)))
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def to_e4m3(values):
    size = np.minimum(np.abs(np.nan_to_num(values).astype(np.float64)), 448)
    above = np.searchsorted(E4M3, size)
    below = np.maximum(above - 1, 0)
    up, down = E4M3[above] - size, size - E4M3[below]
    code = np.where((up < down) | ((up == down) & (above % 2 == 0)), above, below)
    return np.where(np.isnan(values), 0x7F, code | np.signbit(values) << 7).astype(np.uint8)


def quantise(tokens, fp8):
    """The data and scales of bf16 [tokens, hidden]."""
    groups = to_float(tokens).reshape(len(tokens), tokens.shape[1] // 128, 128)
    with np.errstate(all="ignore"):
        most = np.where(np.isnan(groups), 0, np.abs(groups)).max(axis=2, initial=f32(1e-4))
        scales, multipliers = most * f32(1 / 448), f32(448) / most
        if fp8 != "plain":
            exponents = np.ceil(np.log2(scales.astype(np.float64))).clip(max=128)
            scales, multipliers = np.exp2(exponents).astype(f32), np.exp2(-exponents).astype(f32)
        data = to_e4m3(groups * multipliers[..., None]).reshape(tokens.shape)
    if fp8 == "ue8m0":
        scales = (exponents + 127).astype(np.uint8).view(np.int32)
    return data, scales


def fused(weights, values, sums):
    """weights * values + sums, rounded once: to odd in doubles first, and then to a float."""
    with np.errstate(all="ignore"):
        product, sums = weights.astype(np.float64) * values, sums.astype(np.float64)
        total = product + sums
        part = total - product
        error = (product - (total - part)) + (sums - part)
        is_inexact = np.isfinite(error) & (error != 0) & (total.view(np.int64) % 2 == 0)
        return np.where(is_inexact, np.nextafter(total, error * np.inf), total).astype(f32)


def expert_output(rows, expert):
    """A stand-in for an expert that tells every one apart, exactly."""
    return rows ^ np.uint16(expert % 128)


@dataclass
class Batch:
    tokens: np.ndarray
    experts: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Case:
    """Every rank's inputs for one call. Any rank can work out the others'."""

    seed: int
    ranks: int
    experts: int = 3
    max_tokens: int = 9
    hidden: int = 512
    top_k: int = 4
    index_type: str = "int32"

    def batch(self, rank):
        random = np.random.default_rng([self.seed, rank])
        count = random.choice(
            [0, 1, self.max_tokens, random.integers(self.max_tokens + 1)], p=[0.1, 0.1, 0.4, 0.4]
        )
        sizes = 2.0 ** random.integers(-20, 20, (count, 1))
        tokens = to_bf16(random.standard_normal((count, self.hidden)) * sizes)
        # Repeats and unused picks included.
        experts = random.integers(-1, self.ranks * self.experts, (count, self.top_k))
        weights = random.standard_normal((count, self.top_k)).astype(f32)
        return Batch(tokens, experts.astype(self.index_type), weights)

    def rows_for(self, expert, members):
        """(rank, token numbers, bf16 rows) from each member, in order."""
        for rank in sorted(members):
            batch = self.batch(rank)
            numbers = np.flatnonzero((batch.experts == expert).any(axis=1))
            yield rank, numbers, batch.tokens[numbers]

    def sums(self, rank, members):
        batch = self.batch(rank)
        sums = np.zeros(batch.tokens.shape, f32)
        for experts, weights in zip(batch.experts.T, batch.weights.T, strict=True):
            counts = (experts >= 0) & np.isin(experts // self.experts, list(members))
            outputs = to_float(expert_output(batch.tokens, experts[:, None]))
            sums[counts] = fused(weights[:, None], outputs, sums)[counts]
        return to_bf16(sums)


def check_dispatched(case, rank, members, got, fp8=None):
    """Gives the experts' bf16 outputs, in the layout that combine takes."""
    outputs = np.zeros(got.rows.shape, np.uint16)
    for local in range(case.experts):
        expert, first = rank * case.experts + local, 0
        for source, numbers, rows in case.rows_for(expert, members):
            places = slice(first, first + len(numbers))
            assert got.handle.ranges[local, source] == first << 32 | len(numbers)
            np.testing.assert_array_equal(got.handle.sources[local, places], numbers)
            data, scales = quantise(rows, fp8) if fp8 else (rows, None)
            assert got.rows[local, places].tobytes() == data.tobytes()
            assert scales is None or got.scales[local, places].tobytes() == scales.tobytes()
            outputs[local, places] = expert_output(rows, expert)
            first += len(numbers)
        assert got.counts[local] == first == (got.handle.ranges[local] & 0xFFFFFFFF).sum()
    return outputs
