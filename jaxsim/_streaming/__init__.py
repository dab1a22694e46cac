"""The parts of `jaxsim.streaming`.

`state` defines the stored form of a stream's moments. `inputs` checks a batch on the host, `batch` merges its moments
into the state, and `scores` computes the scores of a state.
"""
