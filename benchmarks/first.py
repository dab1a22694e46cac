"""Prints the seconds of a process's first debiased CKA: `python -m benchmarks.first jaxsim|cka layers.npy`."""

import sys
import time

import numpy as np

if __name__ == "__main__":
    a, b = map(list, np.load(sys.argv[2]))
    if sys.argv[1] == "jaxsim":
        import jaxsim

        start = time.perf_counter()
        np.asarray(jaxsim.pairwise(a, b, measure="debiased_cka"))
    else:
        import torch
        from cka import cka_from_features

        start = time.perf_counter()
        cka_from_features(*(torch.from_numpy(np.stack(layers)) for layers in (a, b)))
    print(time.perf_counter() - start)
