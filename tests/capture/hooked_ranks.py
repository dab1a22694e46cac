"""One of two processes that train on hooked layers alone, over gloo. It saves what test_torch_training.py checks."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from jaxsim import capture, objectives

RANKS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        return x + self.out(self.mlp(x).sin())


class Net(nn.Module):
    def __init__(self, depth=3, checkpointed=False, skipped=()):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, 4)
        self.h = nn.ModuleList(Block() for _ in range(depth))
        self.norm = nn.LayerNorm(4)
        self.checkpointed = checkpointed
        self.skipped = skipped

    def forward(self, x):
        x = self.embed(x)
        for i, block in enumerate(self.h):
            if i not in self.skipped:
                x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.norm(x)


def in_ddp(net, hooks_inside=False, **options):
    """The module to call, and the one to hook."""
    model = DistributedDataParallel(net, **options)
    return model, net if hooks_inside else model


def in_fsdp(net, checkpointed=False):
    net.checkpointed = checkpointed
    for module in (*net.h, net):
        fully_shard(module)
    return net, net


WRAPPERS = {
    "ddp": in_ddp,
    "inside ddp": partial(in_ddp, hooks_inside=True),
    "unused parameters": partial(in_ddp, hooks_inside=True, find_unused_parameters=True),
    "static graph": partial(in_ddp, static_graph=True),
    "fsdp": in_fsdp,
    "fsdp with checkpoints": partial(in_fsdp, checkpointed=True),
}
LOSSES = {}


def whole_gradient(parameter):
    gradient = torch.zeros(parameter.shape) if parameter.grad is None else parameter.grad
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def trained(wrap, rank):
    """The gradients of three steps, for all rows or with a rank's part of them."""
    net = Net()
    model, hooked = (net, net) if wrap is None else wrap(net)
    group = None if rank is None else distributed.group.WORLD
    loss = LOSSES.setdefault(group, objectives.for_torch(objectives.alignment_loss, group=group))
    gradients = []
    for x in torch.randn(3, 32, 4):
        x = x if rank is None else x[rank::RANKS]
        net.zero_grad()
        with capture.hooks(hooked, layers=lambda name, _: name.endswith("mlp")) as hidden:
            model(x)
        loss(list(hidden.values()), [x**2] * 3, drop_outliers=False).backward()
        gradients.append(torch.cat([whole_gradient(parameter).flatten() for parameter in net.parameters()]))
    return torch.stack(gradients)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    found = {name: trained(wrap, rank) for name, wrap in WRAPPERS.items()}
    try:
        trained(partial(in_ddp, hooks_inside=True, static_graph=True), rank)
    except RuntimeError as error:
        found["refusal"] = str(error)
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()
