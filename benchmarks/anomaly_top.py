"""Draw a fleet's top detours, to judge by eye.

    python benchmarks/anomaly_top.py TRIPS MAP OUT.png

The model is fitted on the same trips, as in `waylore detour-rates`. Red is the stretch, green the
expected route, a triangle the start, and a yellow dot a halt.
"""

import json
import sys

import matplotlib.pyplot as plt
import numpy as np
import shapely

import waylore as wl

ROWS, COLUMNS = 3, 5


def draw(ax, trips, found):
    fixes = slice(*trips.offsets[found["index"] : found["index"] + 2])
    track = np.column_stack([trips.lon[fixes], trips.lat[fixes]])
    ax.plot(*track.T, ".-", color="grey", linewidth=0.8, markersize=3)
    stretch = track[found["detour_first_fix"] : found["detour_last_fix"] + 1]
    ax.plot(*stretch.T, ".-", color="red", linewidth=1, markersize=4)
    ax.plot(*shapely.get_coordinates(shapely.from_wkt(found["expected_route"])).T, color="green")
    halts = [first for first, _ in json.loads(found["halts"] or "[]")]
    ax.plot(*track[halts].T, "o", color="gold", markeredgecolor="black")
    ax.plot(*track[0], "b^", markersize=9)
    ax.set(xticks=[], yticks=[])
    ax.set_aspect(1 / np.cos(np.radians(track[0, 1])), "datalim")
    ax.set_title(
        f"{found['detour_score']:.2f}: +{found['extra_m'] / 1000:.1f} km, "
        f"+{found['extra_s'] / 60:.0f} min, halted {found['halted_s'] / 60:.0f} min"
    )


def main(trips, city, output):
    matched = wl.match(trips, city)
    # Enough trips must be flagged for each of those drawn to have a stretch.
    share = min(max(0.01, 4 * ROWS * COLUMNS / len(matched)), 0.5)
    found = wl.fit("anomaly", matched, engine="classic", flagged_share=share).predict(matched)
    detours = found.with_row_index().filter(detour_reason="detour")
    top = detours.sort("detour_score", descending=True).iter_rows(named=True)
    figure, axes = plt.subplots(ROWS, COLUMNS, figsize=(20, 13), layout="constrained")
    for ax, row in zip(axes.flat, top, strict=False):
        draw(ax, matched.trips, row)
    figure.savefig(output, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
