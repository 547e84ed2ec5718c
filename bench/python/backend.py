"""Times the torch.distributed backend beside gloo, among four emulated sites. It needs root."""

import argparse
import sys
import tempfile

import torch
from common import RANKS, ROOT, SITES, json_of, report, throwaway_key


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="far", help="the links, as for bench/wan/sites")
    args = parser.parse_args()

    def seconds(script: str, *flags: str) -> float:
        command = [SITES, 4, args.profile, RANKS, sys.executable, ROOT / "bench" / script, *flags]
        time = float(json_of(*command)["p50_us"]) / 1e6
        print(f"{script} {' '.join(flags[:3])}: {time:.2f} s", flush=True)
        return time

    with throwaway_key(), tempfile.TemporaryDirectory() as folder:
        gloo, ours = (
            seconds("peers/gloo_collectives.py", "--backend", backend, "--rounds=6")
            for backend in ["gloo", "tensorduct"]
        )
        report("all-reduce, speed ÷ gloo's", gloo / ours, least=2.4)

        gloo, ours = (
            seconds("python/ddp_rank.py", "--backend", backend, "--save", f"{folder}/{backend}")
            for backend in ["gloo", "tensorduct"]
        )
        int8 = seconds("python/ddp_rank.py", "--backend", "tensorduct", "--int8")
        report("DDP step, speed ÷ gloo's", gloo / ours, least=2)
        report("DDP step in int8, speed ÷ gloo's", gloo / int8, least=4)
        difference = torch.load(f"{folder}/gloo") - torch.load(f"{folder}/tensorduct")
        report("largest difference from gloo's weights", difference.abs().max().item(), most=1e-6)


if __name__ == "__main__":
    main()
