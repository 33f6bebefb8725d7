"""A tower's record of its epochs. It decides early stopping, and which checkpoints count."""

from dataclasses import asdict, dataclass, field

from upath import UPath

from pipeline.storage import check_format, read_json, remove, write_json

# Of this record and of the checkpoints that it points to.
FORMAT_VERSION = 1
# Smaller gains in validation AUC do not put off early stopping.
MIN_GAIN = 1e-4


@dataclass(frozen=True)
class Epoch:
    number: int
    rows: int
    rows_per_second: float
    loss: float
    # None until the epoch is over.
    valid: dict[str, float] | None = None

    @property
    def auc(self) -> float:
        assert self.valid is not None
        return self.valid["auc"]


@dataclass
class Progress:
    folder: UPath
    finished: list[Epoch] = field(default_factory=list)
    running: Epoch | None = None

    @classmethod
    def read(cls, folder: UPath) -> "Progress":
        path = folder / "progress.json"
        if not path.exists():
            return cls(folder)
        record = read_json(path)
        check_format(record, FORMAT_VERSION, path)
        running = record["running"] and Epoch(**record["running"])
        return cls(folder, [Epoch(**epoch) for epoch in record["finished"]], running)

    def write(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "finished": [asdict(epoch) for epoch in self.finished],
            "running": self.running and asdict(self.running),
        }
        write_json(self.folder / "progress.json", record)

    @property
    def best(self) -> Epoch:
        return max(self.finished, key=lambda epoch: epoch.auc)

    def has_stalled(self, patience: int) -> bool:
        scores = [epoch.auc for epoch in self.finished]
        return len(scores) > patience and max(scores[-patience:]) < max(scores[:-patience]) + MIN_GAIN

    def weights(self, epoch: int) -> UPath:
        """The checkpoint of what was validated."""
        return self.folder / "checkpoints" / f"weights-{epoch}"

    def state(self, epoch: int) -> UPath:
        """The checkpoint of what else it takes to go on: unaveraged weights and optimizer state."""
        return self.folder / "checkpoints" / f"state-{epoch}"

    def prune(self) -> None:
        last = self.finished[-1].number
        kept = {self.weights(self.best.number).name, self.weights(last).name, self.state(last).name}
        for checkpoint in list((self.folder / "checkpoints").iterdir()):
            if checkpoint.name not in kept:
                remove(checkpoint)
