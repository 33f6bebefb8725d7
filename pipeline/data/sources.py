"""The raw files of a training run, checked against its settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.files import Part, RawFile, find_files, split_into_parts
from pipeline.data.splits import HELD_OUT, SPLITS, SplitRule
from pipeline.errors import UserError
from pipeline.settings import DataSettings


@dataclass(frozen=True)
class Sources:
    # By the split that names them.
    files: dict[str, list[RawFile]]
    features: list[str]

    @classmethod
    def find(cls, data: DataSettings) -> "Sources":
        """Reads headers only, and refuses what they show to be wrong."""
        given = {split: location for split in SPLITS if (location := getattr(data, split))}
        files = {split: find_files(location, f"data.{split}", data.delimiter) for split, location in given.items()}
        _refuse_overlap(files)
        first = files["train"][0]
        first.require([data.label_column], "data.label")
        for role in ("categorical", "numeric", "ignore"):
            first.require(getattr(data, role), f"data.{role}")
        seen = dict.fromkeys(name for file in files["train"] for name in file.columns)
        features = [name for name in seen if name not in (data.label, *data.ignore)]
        for file in (file for group in files.values() for file in group):
            file.require([data.label_column], "data.label")
            file.require(features, "a feature in other files; data.ignore leaves one out")
        return cls(files, features)

    def versions(self) -> dict[str, list[tuple[str, str]]]:
        return {split: [(str(file.path), file.version) for file in files] for split, files in self.files.items()}

    def parts(self, data: DataSettings) -> list[tuple[Part, SplitRule]]:
        """A held-out split that has no files of its own is drawn from the training files."""
        drawn = [0.0 if split in self.files else data.held_out_share for split in HELD_OUT]
        shares = {"train": (1 - sum(drawn), *drawn), "valid": (0.0, 1.0, 0.0), "test": (0.0, 0.0, 1.0)}
        split_of = {file.path: split for split, files in self.files.items() for file in files}
        parts = split_into_parts([file for files in self.files.values() for file in files])
        return [(part, SplitRule(shares[split_of[part.file.path]], data.seed)) for part in parts]


def _refuse_overlap(files: dict[str, list[RawFile]]) -> None:
    owners: dict[str, str] = {}
    for split, group in files.items():
        for path in _resolved(group):
            if owners.setdefault(path, split) != split:
                raise UserError(f"{path} is in both data.{owners[path]} and data.{split}; splits share no rows.")


def _resolved(files: Sequence[RawFile]) -> list[str]:
    return [str(file.path.resolve()) for file in files]
