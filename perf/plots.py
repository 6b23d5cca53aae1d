"""A sweep's two plots."""

import io
from collections import defaultdict
from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from tritensor._files import write_atomically
from tritensor.perf.sweeping import Record
from tritensor.perf.tables import PEER_TITLES, labels_of, peers_in


def write_plots(folder: Path, facts: dict[str, str], records: list[Record]) -> None:
    timed = [record for record in records if record["gb_per_s"]]
    # Names are the user's, and a dollar sign in one is not mathematics.
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        for name, draw in (("copy_share.png", _copy_share), ("bandwidth.png", _bandwidth)):
            figure = draw(timed)
            if figure:
                figure.suptitle(f"tritensor {facts['tritensor']} on {facts['machine']}")
                image = io.BytesIO()
                figure.savefig(image, format="png", dpi=120)
                write_atomically(folder / name, image.getvalue())


def _copy_share(records: list[Record]) -> Figure | None:
    records = [record for record in records if record.get("vs_copy")]
    if not records:
        return None
    figure = Figure((10, min(1.8 + 0.24 * len(records), 200)), layout="constrained")
    axes, rows = figure.subplots(), range(len(records))
    axes.barh(rows, [100 * record["vs_copy"] for record in records], color="lightsteelblue", label="tritensor")
    others = [peer for peer in peers_in(records) if peer != "copy"]
    for peer, marker, colour in zip(others, "oDs^", ("C1", "C2", "C3", "C4"), strict=False):
        shares = [100 * each["vs_copy"] / (each[f"vs_{peer}"] or float("nan")) for each in records]
        axes.plot(shares, rows, marker, color=colour, markersize=4, label=PEER_TITLES[peer])
    axes.axvline(100, color="black", linewidth=0.8)
    axes.set_yticks(rows, [label[:70] for label in labels_of(records)], fontsize=8)
    axes.set(xlabel="% of a plain copy's speed", ylim=(len(records) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


def _bandwidth(records: list[Record]) -> Figure | None:
    if not records:
        return None
    series = defaultdict(list)
    for record in sorted(records, key=lambda record: record["bytes"]):
        series[f"{record['name'][:50]} ({record['dtype']})"].append((record["bytes"] / 2**20, record["gb_per_s"]))
    figure = Figure((11, min(max(5, 0.17 * len(series)), 200)), layout="constrained")
    axes, lines = figure.subplots(), {}
    for place, (label, points) in enumerate(series.items()):
        style = {"color": colormaps["tab10"](place % 10), "marker": "osD^vP"[place // 10 % 6]}
        lines[label] = axes.plot(*zip(*points, strict=True), **style)[0]  # type: ignore[arg-type]
    copies = sorted(
        (each["bytes"] / 2**20, each["gb_per_s"] / each["vs_copy"]) for each in records if each.get("vs_copy")
    )
    if copies:
        lines["plain copy"] = axes.plot(*zip(*copies, strict=True), "k_", markersize=12)[0]
    axes.set(xscale="log", xlabel="MiB read and written", ylabel="GB/s", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    # Given explicitly, because matplotlib would drop a label that starts with an underscore.
    axes.legend(list(lines.values()), list(lines), loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False)
    return figure
