"""Trains the GraphSAGE example on Cora with five seeds."""

import argparse
import statistics
import sys

from common import ROOT, json_of, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory with edges.csv and nodes.safetensors")
    example = [sys.executable, ROOT / "python/examples/graphsage.py", parser.parse_args().data]
    accuracies = [json_of(*example, "--seed", seed)["test_accuracy"] for seed in range(5)]
    print("Test accuracies:", *(f"{accuracy:.3f}" for accuracy in accuracies))
    report("mean test accuracy", statistics.mean(accuracies), least=0.79)


if __name__ == "__main__":
    main()
