"""The ratios of a benchmark's JSON as a picture: `python -m benchmarks.chart benchmark.json chart.png`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def chart(record):
    bars = [(row["work"], peer) for row in record["rows"] for peer in row.get("peers", ()) if peer["target"]][::-1]
    figure, ax = plt.subplots(figsize=(9, 0.45 * len(bars) + 1.2), layout="constrained")
    ratios, targets = ([peer[key] for _, peer in bars] for key in ("ratio", "target"))
    ax.barh(
        [f"{work}\nbeside {peer['name']}" for work, peer in bars], [r - 1 for r in ratios], left=1, color="tab:blue"
    )
    ax.plot(targets, range(len(bars)), "|", color="tab:red", ms=18, mew=2, label="target")
    for i, (ratio, target) in enumerate(zip(ratios, targets, strict=True)):
        ax.text(1.08 * max(ratio, target), i, f"{ratio:.3g} x", va="center", size=9)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.5, 2 * max(ratios)), xlabel="the peer's time over jaxsim's", title=record["device"])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.tick_params(axis="y", labelsize=8)
    ax.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    chart(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
