import numpy as np

from pipeline.data import stream
from pipeline.data.rows import Rows
from pipeline.data.shards import Piece, read_piece
from pipeline.storage import locate
from tests.training.harness import write_splits


def test_every_window_after_the_first_comes_through_ray_data_whole_and_in_order(shared_ray, tmp_path, monkeypatch):
    folder, read_here = locate(str(tmp_path)), []
    shards = write_splits(folder, train=[30, 7, 50, 1, 20])["train"]
    pieces = [Piece("train", shard.name, 0, shard.rows) for shard in reversed(shards)]
    expected = Rows.concatenate([read_piece(folder, piece) for piece in pieces])
    monkeypatch.setattr(stream, "WINDOW_CELLS", 4 * 21)
    monkeypatch.setattr(stream, "read_piece", lambda *given: read_here.append(given[1]) or read_piece(*given))

    streamed = Rows.concatenate(list(stream.stream_rows(folder, 4, pieces)))

    assert read_here == pieces[:2]
    assert np.array_equal(streamed.row, expected.row)
    assert np.array_equal(streamed.ids, expected.ids)
    assert not list(stream.stream_rows(folder, 4, []))
