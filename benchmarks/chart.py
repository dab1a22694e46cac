"""Each ratio's range over some runs, printed and drawn: `python -m benchmarks.chart run1.json run2.json chart.png`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import LogLocator


def ratios(records):
    """For each work and peer, the ratio of every run."""
    found = {}
    for row in (row for record in records for row in record["rows"]):
        for peer in row.get("peers", ()):
            found.setdefault((row["work"], peer["name"]), []).append(peer["ratio"])
    return found


def chart(found, device):
    """Each work beside its first peer."""
    first = {}
    for (work, peer), runs in found.items():
        first.setdefault(work, (f"{work}\nbeside {peer}", np.percentile(runs, [0, 50, 100])))
    labels, spans = zip(*reversed(first.values()), strict=True)
    low, middle, high = np.transpose(spans)
    figure, ax = plt.subplots(figsize=(9, 0.45 * len(labels) + 1.2), layout="constrained")
    ax.barh(labels, middle - 1, left=1, xerr=[middle - low, high - middle], capsize=3)
    for i, ratio in enumerate(middle):
        ax.text(1.08 * max(high[i], 1), i, f"{ratio:.1f} x", va="center", size=9)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(low.min() / 1.5, 2 * high.max()), xlabel="the peer's time over jaxsim's", title=device)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    ax.tick_params(axis="y", labelsize=8)
    return figure


if __name__ == "__main__":
    records = [json.loads(Path(path).read_text()) for path in sys.argv[1:-1]]
    found = ratios(records)
    for (work, peer), runs in found.items():
        print(f"{work}, beside {peer}: {np.median(runs):.3g} ({min(runs):.3g} to {max(runs):.3g})")
    chart(found, records[0]["device"]).savefig(sys.argv[-1], dpi=110)
