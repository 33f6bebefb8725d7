"""The built-in log, for a daily job that names no files."""

from datetime import timedelta

from upath import UPath

from pipeline.dataset import synthetic
from pipeline.settings.daily import RetrainSettings
from pipeline.storage import fingerprint, write_json

FOLDER, WRITTEN = "synthetic", "_written.json"


def with_built_in_log(settings: RetrainSettings, parent: UPath) -> RetrainSettings:
    """It is written once, since files that change would make each day a new one."""
    data = settings.data
    folder = parent / FOLDER / fingerprint(data.synthetic.model_dump(), data.seed)
    if not (folder / WRITTEN).exists():
        synthetic.write_log(folder, data, lambda items, function, *shared: (function(one, *shared) for one in items))
        write_json(folder / WRITTEN, {})
    date = settings.date or synthetic.FIRST_DAY + timedelta(data.synthetic.days - 1)
    return settings.model_copy(update={"data": synthetic.reading(folder, data), "date": date})
