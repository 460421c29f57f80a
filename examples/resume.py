"""Distributed training that survives being killed, and goes on with any number of processes.

torchrun --nproc-per-node 2 examples/resume.py DATASET run/    # kill it at any moment
python examples/resume.py DATASET run/                          # takes exactly the remaining samples
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn
from train import small_network

from shardmill.loaders import ShardLoader


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("dataset")
    arguments.add_argument("folder", type=Path, help="for the checkpoint, and a log of each rank's samples")
    arguments.add_argument("--epochs", type=int, default=1)
    arguments.add_argument("--global-batch", type=int, default=32)
    arguments.add_argument("--workers", type=int, default=2)
    arguments.add_argument("--pause", type=float, default=0, help="seconds after each step, to kill it in")
    arguments.add_argument("--init-method", default="env://")
    options = arguments.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        distributed.init_process_group("gloo", options.init_method, rank=rank, world_size=world_size)
    loader = ShardLoader(
        options.dataset,
        batch_size=options.global_batch // world_size,
        image_size=32,
        num_workers=options.workers,
    )
    checkpoint = options.folder / "checkpoint.pt"
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else None
    if saved:
        # First, because the state may reopen an older version, with fewer classes.
        loader.load_state_dict(saved["loader"])
    network = small_network(len(loader.classes))
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    if saved:
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
    model = nn.parallel.DistributedDataParallel(network) if world_size > 1 else network

    options.folder.mkdir(parents=True, exist_ok=True)
    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            losses = nn.functional.cross_entropy(
                model(batch["image"]), batch["label"], ignore_index=-1, reduction="none"
            )
            optimizer.zero_grad()
            (losses * ~batch["repeated"]).mean().backward()
            state = loader.state_dict()
            with (options.folder / f"rank-{rank}-of-{world_size}.jsonl").open("a") as log:
                print(
                    json.dumps({"pid": os.getpid(), "position": state["position"], "ids": batch["id"]}),
                    file=log,
                )
            optimizer.step()
            if rank == 0:
                parts = {
                    "network": network.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "loader": state,
                }
                torch.save(parts, checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
            time.sleep(options.pause)
    if world_size > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
