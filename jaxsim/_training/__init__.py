"""The work behind `jaxsim.objectives`.

`loss.py` has the loss of one batch. It checks the call with `arguments.py`, and scores it by a route of `_moments/`, or
else through `planned.py`. `examples.py` averages such scores over the examples.

The losses over many batches are in `whole.py`, `running.py` and `ranks.py`. Each merges the moments of its batches in
its own shares. `pooled.py` scores the result, and passes the gradient on to one batch.
"""
