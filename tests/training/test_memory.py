import psutil
import pytest

from pipeline.training import memory


@pytest.mark.parametrize(
    ("own", "limits", "expected"),
    [
        ("0::/", {"memory.max": "4096\n"}, 4096),
        ("0::/", {"memory.max": "max\n"}, None),
        ("0::/pod/job", {"pod/memory.max": "2048\n", "pod/job/memory.max": "max\n"}, 2048),
        ("5:cpu:/a\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1024\n"}, 1024),
    ],
)
def test_a_containers_limit_counts_and_not_the_nodes_memory(tmp_path, monkeypatch, own, limits, expected):
    for name, content in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    assert memory.memory_limit() == (expected or psutil.virtual_memory().total)
