"""One rank of a DDP job with 10 million parameters. Rank 0 prints a line of JSON."""

import argparse
import json
import statistics
import time

import torch
import torch.distributed as dist
from tensorduct.torch import Int8State, int8_hook
from torch import nn

WIDTH = 1000
LAYERS = 10
BATCH = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", help="where rank 0 writes the last weights")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group(args.backend)
    torch.manual_seed(dist.get_rank())
    layers = [module for _ in range(LAYERS) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    if args.int8:
        model.register_comm_hook(Int8State(), int8_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    seconds = torch.empty(args.steps, dtype=torch.float64)
    for step in range(args.steps):
        inputs = torch.randn(BATCH, WIDTH)
        began = time.perf_counter()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds[step] = time.perf_counter() - began
    # A step lasts as long as its slowest rank. DDP arranges its buckets in the first two.
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"p50_us": statistics.median(seconds[2:].tolist()) * 1e6}))
        if args.save:
            torch.save(nn.utils.parameters_to_vector(model.parameters()), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
