"""How much transfers slow down a matmul on their GPU. Exits with 1 if a target is missed.

One process runs matrix products on GPU 0, and meanwhile READs random blocks into that GPU from a
second process. Runs without and with transfers alternate, because a GPU's clock follows its heat.
Each row gives the rate at which the transfers ran beside the products, since slower transfers
would disturb them less. Transfers run flat out, two at a time, unless the row limits their rate.
"""

import argparse
import sys
import time
from collections import deque

from arrays import Matmuls, peer_gpu
from gpu import SHARES, open_pair
from gpu_pools import heading
from harness.pair import Pair
from harness.partner import Partner
from harness.rounds import KIB, MIB, medians, repeat
from harness.table import conclude, judged, row, size_label

import towline

PRODUCTS, ROUNDS = 200, 3
MOST_SLOWDOWN = 0.1
ONE_NIC = 50e9  # bytes a second, at 400 Gbit/s
# The transport, the gpu_share, and for each row a block size and a limit on the rate.
CASES: list[tuple[str, str, list[tuple[int, float | None]]]] = [
    ("shm", "default", [(32 * KIB, None), (32 * KIB, ONE_NIC), (MIB, None), (MIB, ONE_NIC)]),
    ("tcp", "default", [(32 * KIB, None)]),
    ("shm", "100%", [(32 * KIB, None), (32 * KIB, ONE_NIC)]),
]


def rate_beside(matmuls: Matmuls, transfers: list[towline.Transfer], limit: float | None) -> float:
    """Posts the transfers again and again during a run. Only those that end within it count."""
    start, moved = time.perf_counter(), 0
    matmuls.start(PRODUCTS)
    running = deque(transfer.post(after=None) for transfer in transfers[: 1 if limit else 2])
    while True:
        ended = running.popleft().wait()
        if not matmuls.is_running():
            break
        moved += ended.nbytes
        if limit:
            time.sleep(max(start + moved / limit - time.perf_counter(), 0))
        running.append(ended.post(after=None))
    for transfer in running:
        transfer.wait()
    return moved / float(matmuls.seconds())


def measure(
    matmuls: Matmuls, pair: Pair, request: int, size: int, limit: float | None
) -> list[float]:
    """The seconds for a product alone and beside transfers, and those transfers' bytes a second."""
    count = request // size
    here, there = pair.choose(size, 2 * count)
    transfers = [
        pair.agent.prepare(
            pair.theirs.blocks(size)[there[half]], pair.ours.blocks(size)[here[half]]
        )
        for half in (slice(count), slice(count, None))
    ]

    def one_round() -> tuple[float, float, float]:
        matmuls.start(PRODUCTS)
        alone = matmuls.seconds()
        rate = rate_beside(matmuls, transfers, limit)
        return alone / PRODUCTS, matmuls.seconds() / PRODUCTS, rate

    for transfer in transfers:  # maps the source, and opens streams
        transfer.post(after=None).wait()
    figures = medians(repeat(one_round, ROUNDS, 0))
    pair.check(size, here, there)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--request", type=int, default=256, help="in MiB")
    request, matmuls = parser.parse_args().request * MIB, Matmuls()
    print(f"Products of {matmuls.description}, beside READs from GPU {peer_gpu()} to GPU 0.")
    columns = "gpu_share", "Their GB/s", "Product alone, ms", "Beside them", "Slower by", "Target"
    heading("READs", *columns)
    with Partner() as remote:
        for transport, share, rows in CASES:
            options = SHARES[share] | {"transports": transport}
            with open_pair(remote, request, peer_gpu(), **options) as pair:
                for size, limit in rows:
                    alone, beside, rate = measure(matmuls, pair, request, size, limit)
                    pace = f"up to {limit / 1e9:.0f} GB/s" if limit else "flat out"
                    slowdown, has_target = beside / alone - 1, share == "default"
                    is_missed = slowdown >= MOST_SLOWDOWN or not rate  # starved transfers
                    verdict = judged(f"{slowdown:.1%}", has_target and is_missed)
                    figures = f"{rate / 1e9:.1f}", f"{alone * 1e3:.3f}", f"{beside * 1e3:.3f}"
                    case = f"{size_label(size)} by {transport}, {pace}"
                    row(case, share, *figures, verdict, has_target and f"{MOST_SLOWDOWN:.0%}")
    return conclude()


if __name__ == "__main__":
    sys.exit(main())
