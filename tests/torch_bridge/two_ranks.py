"""One of two processes that train with DistributedDataParallel over gloo. It saves what test_torch_groups.py checks."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as distributed

from jaxsim import objectives

RANKS = 2


def two_losses(student, teacher, weights):
    """A user's own function, with a weighted loss and one on a single set of layers."""
    layers = [student[:, :4], student[:, 4:9]]
    return objectives.cka_loss(student, teacher, sample_weight=weights) + 2 * objectives.redundancy_loss(layers)


def results(x, y, cut, rank=None):
    """The values and the model's gradients, for all rows, or for a rank's part of them."""
    torch.manual_seed(0)
    model = torch.nn.Linear(x.shape[1], 48)
    total_rows = len(x)
    rows = np.s_[:] if rank is None else (np.s_[:cut], np.s_[cut:])[rank]
    x, y, weights = (torch.tensor(z[rows]) for z in (x, y, np.arange(len(x), dtype=np.float32) % 5))
    group = None if rank is None else distributed.group.WORLD
    wrapped = model if rank is None else torch.nn.parallel.DistributedDataParallel(model)
    found = {}

    def keep(name, value):
        model.zero_grad()
        value.backward()
        found[name] = value.item(), model.weight.grad.clone()

    keep("nbs", copy.deepcopy(objectives.for_torch(objectives.nbs_loss, group=group))(wrapped(x), y))
    # The first 300 rows are all huge. By its own rows alone, the rank that holds them would find none.
    huge = y * torch.tensor(np.where(np.arange(total_rows) < 300, 50, 1)[rows, None]).float()
    keep("outliers", objectives.for_torch(objectives.alignment_loss, group=group)([wrapped(x)], [huge]))
    if cut == 0:
        return found
    keep("own", objectives.for_torch(two_losses, group=group)(wrapped(x), y, weights))
    output = wrapped(x)
    students = {"wide": output, "narrow": output[:, :5]}
    if rank == 1:
        students = dict(reversed(students.items()))
    keep("order", objectives.for_torch(objectives.alignment_loss, group=group)(students, {"wide": y, "narrow": y**2}))
    if group is not None:
        with pytest.raises(ValueError, match="The ranks disagree"), torch.no_grad():
            objectives.for_torch(objectives.cka_loss, group=group)(x[:, : 4 + rank], y)
    running = objectives.for_torch(objectives.running_loss, has_aux=True, group=group)
    state = objectives.running_init([model(x)], [y])
    for inputs, target in ((x.flip(1), huge), (x, y)):
        value, state = running(state, [wrapped(inputs)], [target])
        keep("running", value)
    return found


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    x, y = np.load(folder / "layers.npy")
    torch.save({cut: results(x, y, cut, rank) for cut in (0, 300)}, folder / f"{rank}.pt")
    distributed.destroy_process_group()
