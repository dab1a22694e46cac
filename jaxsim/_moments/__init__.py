"""The direct way from whole layers to scores, on which losses, streams and process groups stand. It has no planner.

`shift.py` centres and weighs a layer. `moments.py` forms the d x d moments of rows, and `merging.py` pools those of
several parts. `score.py` gives them to a measure. `grams.py`, `debiased.py` and `cosines.py` hold the forms that need
the rows themselves, and `route.py` chooses among them all.
"""
