"""Trains the example language model at four emulated `rough` sites, twice. It needs root.

The first run is exact and undisturbed. The second uses int8, and one site is killed halfway and
started again.
"""

import argparse
import json
import os
import subprocess
import sys

from common import ROOT, SITES, json_of, report, throwaway_key

ROUNDS = 30
INNER_STEPS = 20


def start(site: int, text: str, flags: list[str]) -> "subprocess.Popen[str]":
    program = [sys.executable, str(ROOT / "python/examples/diloco_lm.py"), text, *flags]
    program += [f"--meet={os.environ[f'IP_{other}']}:30050" for other in range(4)]
    program += ["--size=4", f"--rounds={ROUNDS}", f"--inner-steps={INNER_STEPS}"]
    command = os.environ[f"ON_{site}"].split() + program
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run_sites(text: str, disturbs: bool) -> None:
    flags = ["--encoding=int8"] if disturbs else []
    sites = [start(site, text, flags) for site in range(4)]
    if disturbs:
        halfway = f"step {ROUNDS // 2 * INNER_STEPS}:"
        next(line for line in sites[2].stdout or [] if line.startswith(halfway))
        sites[2].kill()
        sites[2].wait()
        sites[2] = start(2, text, flags)
    outputs = [site.communicate()[0].splitlines() for site in sites]
    print(json.dumps([json.loads(lines[-1]) | {"start": lines[0]} for lines in outputs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file to train on")
    parser.add_argument("--run", choices=["exact", "disturbed"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        return run_sites(args.text, args.run == "disturbed")
    with throwaway_key():
        exact, disturbed = (
            json_of(SITES, 4, "rough", sys.executable, __file__, args.text, "--run", run)
            for run in ["exact", "disturbed"]
        )
    print(f"Losses: {exact[0]['loss']:.4f} exact, {disturbed[0]['loss']:.4f} disturbed.")
    print(f"After its restart, {disturbed[2]['start']}.")
    report("different sets of weights", len({site["weights"] for site in disturbed}), most=1)
    report("difference in loss", abs(disturbed[0]["loss"] / exact[0]["loss"] - 1), most=0.03)


if __name__ == "__main__":
    main()
