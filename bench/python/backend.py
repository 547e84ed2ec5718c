"""Times the torch.distributed backend beside gloo, among four emulated sites. It needs root."""

import argparse
import statistics
import sys
import tempfile

import torch
from common import RANKS, ROOT, SITES, json_of, report, throwaway_key


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="far", help="the links, as for bench/wan/sites")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    def seconds(script: str, *flags: str) -> float:
        command = [SITES, 4, args.profile, RANKS, sys.executable, ROOT / "bench" / script, *flags]
        return float(json_of(*command)["p50_us"]) / 1e6

    with throwaway_key(), tempfile.TemporaryDirectory() as folder:
        all_reduce = ["peers/gloo_collectives.py", "--rounds=6", "--backend"]
        ddp = ["python/ddp_rank.py", "--backend"]
        cases = {
            "gloo's all-reduce": [*all_reduce, "gloo"],
            "all-reduce": [*all_reduce, "tensorduct"],
            "gloo's DDP step": [*ddp, "gloo", "--save", f"{folder}/gloo"],
            "DDP step": [*ddp, "tensorduct", "--save", f"{folder}/tensorduct"],
            "DDP step in int8": [*ddp, "tensorduct", "--int8"],
        }
        runs = [{name: seconds(*case) for name, case in cases.items()} for _ in range(args.repeats)]
        difference = torch.load(f"{folder}/gloo") - torch.load(f"{folder}/tensorduct")

    for name in cases:
        print(f"{name}, s:", *(f"{run[name]:.2f}" for run in runs))
    for name, peer, bar in [
        ("all-reduce", "gloo's all-reduce", 2.4),
        ("DDP step", "gloo's DDP step", 2),
        ("DDP step in int8", "gloo's DDP step", 4),
    ]:
        ratio = statistics.median(run[peer] / run[name] for run in runs)
        report(f"{name}, speed ÷ gloo's", ratio, least=bar)
    report("largest difference from gloo's weights", difference.abs().max().item(), most=1e-6)


if __name__ == "__main__":
    main()
