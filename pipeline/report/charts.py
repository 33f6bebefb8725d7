"""Charts, as SVG. Each takes findings as the JSON files hold them."""

import io
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from pipeline.settings.fit import ENSEMBLE

# On import, matplotlib would read the user's styles, search the machine's fonts and write to the home folder.
with TemporaryDirectory() as scratch, patch.dict(os.environ, MPLCONFIGDIR=scratch, MPL_IGNORE_SYSTEM_FONTS="1"):
    from matplotlib import rc_context
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler
    from matplotlib.ticker import MaxNLocator

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
STYLE: dict[Any, Any] = {
    # Names stay text: a $ starts no formula, and the browser draws any script.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "afnplus",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":", "-."]) * cycler(color=COLOURS),
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
WIDTH = 11
LABEL_LENGTH, SHOWN_BARS = 40, 15

type Chart = Callable[[Figure, Any], None]


def svg(chart: Chart, findings: Any) -> str:
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        chart(figure := Figure((WIDTH, 3.1), layout="tight"), findings)
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def learning(figure: Figure, towers: Mapping[str, Any], metrics: Mapping[str, str]) -> None:
    (first, name), (second, other) = metrics.items()
    titles = {
        "loss": "Training loss",
        second: f"Validation {other}",
        first: f"Validation {name} (a dot for the epoch kept)",
    }
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        lines = []
        for tower in towers.values():
            points = [(epoch | epoch["valid"])[key] for epoch in tower["epochs"]]
            lines += axes.plot(range(1, len(points) + 1), points, marker="o", markevery=[tower["kept_epoch"] - 1])
        _by_epoch(axes, title)
    _legend(figure.axes[0], lines, list(towers))


def ranking(figure: Figure, curves: Mapping[str, Any], prefix: str) -> None:
    curves = {name.rpartition("/")[2]: own for name, own in curves.items() if name.rpartition("/")[0] == prefix[:-1]}
    roc, calibration = figure.subplots(1, 2)
    lines = []
    for name, curve in curves.items():
        style: dict[str, Any] = {"color": "black", "linestyle": "-"} if name == ENSEMBLE else {}
        lines += roc.plot(curve["roc"]["false_positive_rate"], curve["roc"]["true_positive_rate"], linewidth=1, **style)
        calibration.plot(
            curve["calibration"]["predicted"], curve["calibration"]["observed"], marker=".", linewidth=1, **style
        )
    for axes in (roc, calibration):
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.6, linestyle="--")
    roc.set(title="ROC", xlabel="False positive rate", ylabel="True positive rate")
    calibration.set(title="Calibration", xlabel="Predicted click rate", ylabel="Observed click rate")
    _legend(roc, lines, list(curves))


def orders(figure: Figure, epochs: Sequence[Mapping[str, Any]]) -> None:
    titles = {
        "field_orders": "Field orders: the exponents",
        "cross_orders": "Cross orders: each neuron's sum of |exponent|",
    }
    numbers = [epoch["number"] for epoch in epochs]
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        lowest, low, median, high, highest = np.transpose([epoch["snapshot"][key] for epoch in epochs])
        axes.vlines(numbers, lowest, highest, linewidth=1, label="5% to 95%")
        axes.vlines(numbers, low, high, linewidth=7, alpha=0.45, label="25% to 75%")
        axes.plot(numbers, median, color="black", marker=".", linewidth=1, label="median")
        _by_epoch(axes, title)
    figure.axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1))


def importance(figure: Figure, columns: Sequence[Mapping[str, Any]], titles: Mapping[str, str]) -> None:
    columns = sorted(columns, key=lambda one: -one[next(iter(titles))])[:SHOWN_BARS]
    figure.set_figheight(0.9 + 0.23 * len(columns))
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        _bars(axes, [_label(one["column"]) for one in columns], [one[key] for one in columns], COLOURS[2])
        axes.set_title(f"{title} is worse by")


def strengths(figure: Figure, afn: Mapping[str, Any]) -> None:
    columns = afn["importance"][:SHOWN_BARS]
    figure.set_figheight(1.1 + 0.23 * max(len(columns), len(afn["crosses"])))
    crosses, effects, exponents = figure.subplots(1, 3)
    names = [_cross_label(cross["columns"]) for cross in afn["crosses"]]
    _bars(crosses, names, [cross["effect"] for cross in afn["crosses"]], COLOURS[1])
    crosses.set(title="Strongest crosses", xlabel="Effect on the logit")
    for axes, key in ((effects, "effect"), (exponents, "orders")):
        _bars(
            axes, [_label(column["column"], 24) for column in columns], [column[key] for column in columns], COLOURS[0]
        )
    effects.set(title="Columns", xlabel="Effect on the logit, with its crosses")
    exponents.set(title="The paper's measure", xlabel="Sum of |exponent| over the neurons")


def comparison(figure: Figure, rows: Sequence[Mapping[str, Any]], titles: Mapping[str, str]) -> None:
    """A line along the one setting that varies, if that is all that does; else a dot for each model."""
    is_sweep = len({(row["model"], *row["varied"]) for row in rows}) == 1 and len(rows[0]["varied"]) == 1
    places = list(range(len(rows)))
    if is_sweep:
        # Numbers, and lists of them. A null among them leaves the order as it was run.
        with suppress(TypeError):
            rows = sorted(rows, key=lambda row: list(row["varied"].values()))
    else:
        rows = sorted(rows, key=lambda row: row["valid"][next(iter(titles))]["mean"])
        figure.set_figheight(1.1 + 0.25 * len(rows))
    pair = figure.subplots(1, 2, sharey=not is_sweep)
    for axes, (key, title) in zip(pair, titles.items(), strict=False):
        means, spreads = ([row["test"][key][part] or 0 for row in rows] for part in ("mean", "spread"))
        if is_sweep:
            [setting] = rows[0]["varied"]
            axes.errorbar(places, means, yerr=spreads, marker="o")
            axes.set_xticks(places, [_label(str(row["varied"][setting])) for row in rows])
            axes.set_xlabel(f"{rows[0]['model']}: {setting}")
        else:
            axes.errorbar(means, places, xerr=spreads, fmt="o")
            axes.set_yticks(places, [_label(row["name"], 2 * LABEL_LENGTH) for row in rows])
        axes.set_title(f"Test {title}")


def _by_epoch(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _legend(axes: Axes, lines: Sequence[Any], names: Sequence[str]) -> None:
    axes.legend(lines, list(map(_label, names)), ncols=1 + len(names) // 10, fontsize=9 if len(names) < 10 else 7)


def _bars(axes: Axes, names: Sequence[str], lengths: Sequence[float], colour: str) -> None:
    axes.barh(range(len(names)), lengths, color=colour)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _cross_label(columns: Sequence[str]) -> str:
    length = LABEL_LENGTH if sum(map(len, columns)) <= LABEL_LENGTH else LABEL_LENGTH // len(columns)
    return " \N{MULTIPLICATION SIGN} ".join(_label(name, length) for name in columns)


def _label(text: str, length: int = LABEL_LENGTH) -> str:
    """The tables have it whole. XML has no place for control characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= length else f"{text[: length // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - length // 2 :]}"
