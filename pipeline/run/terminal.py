"""What a job shows its user."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text
from upath import UPath


class Terminal:
    def __init__(self) -> None:
        # Taken now, since sys.stdout leads to the log while Ray is connected.
        stream = sys.stdout
        # Column names and paths are text, never markup. A log file has no width to wrap at.
        width = None if stream.isatty() else 1000
        self._console = Console(
            file=stream, markup=False, emoji=False, highlight=False, width=width, force_jupyter=False
        )
        self._live: Live | None = None
        self._lines: dict[str, str] = {}

    def say(self, text: str = "") -> None:
        self._console.print(text, soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*header, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*("".join(c if c.isprintable() else repr(c)[1:-1] for c in cell) for cell in row))
        self.say()
        self._console.print(table)
        self.say()

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Inside, a terminal keeps one line per key of `update`; a log gets each line as it comes."""
        self._lines = {}
        if not self._console.is_interactive:
            yield
            return
        with Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
            self._live = live
            try:
                yield
            finally:
                self._live = None

    @property
    def redraws(self) -> bool:
        return self._live is not None

    def update(self, key: str, line: str) -> None:
        if self._lines.get(key) == line:
            return
        self._lines[key] = line
        if self._live:
            self._live.update(Text("\n".join(self._lines.values())), refresh=True)
        else:
            self.say(line)


def shown(path: UPath) -> str:
    """Relative, if it lies below the working directory."""
    is_below = not path.protocol and Path(path.path).is_relative_to(Path.cwd())
    return str(Path(path.path).relative_to(Path.cwd()) if is_below else path)
