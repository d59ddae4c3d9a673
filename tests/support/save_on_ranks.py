"""Run as a program: four ranks on this machine save their chunks of a state dict with torch's own DCP writer."""

import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 4


def save(rank, source, folder):
    dist.init_process_group("gloo", f"file://{folder}.rendezvous", rank=rank, world_size=RANKS)
    mesh, model = init_device_mesh("cpu", (2, 2)), {}
    for at, (name, tensor) in enumerate(sorted(load_file(source).items())):
        cuts = [[Shard(0), Shard(0)], [Shard(0), Shard(tensor.ndim - 1)], [Replicate(), Shard(tensor.ndim // 2)]]
        model[name] = distribute_tensor(tensor, mesh, cuts[at % 3]) if tensor.ndim else tensor
    moments = {name: {"exp_avg": tensor * 0} for name, tensor in model.items()}
    dcp.save({"model": model, "optimizer": {"state": moments}, "step": 5}, checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(save, sys.argv[1:], RANKS, start_method="fork")
