import pytest
import torch
from torch import nn
from torch.export import Dim, export

from pipeline.models.embedding import LocalTables
from pipeline.models.ops.tuning import tuned
from pipeline.models.schema import Feature, Schema, Table
from pipeline.models.tower import Tower
from tests.models.test_formulas import make_tower

# Kinds in any order, and a table that two features share.
ITEMS = Table(0, 9)
SCHEMA = Schema(
    [
        Feature("price", "number", Table(1, 2)),
        Feature("item", "id", ITEMS),
        Feature("seen", "list", ITEMS),
        Feature("user", "id", Table(2, 5)),
    ]
)


def make_batch(rows):
    lengths = torch.randint(1, 5, (rows,))
    ids = torch.stack([torch.randint(size, (rows,)) for size in (2, 9, 5)], dim=1)
    return ids, [torch.randint(9, (int(lengths.sum()),))], [lengths], torch.rand(rows, 1) + 0.01


class Scorer(nn.Module):
    def __init__(self, tower):
        super().__init__()
        self.weights = [0.3 * torch.randn(table.rows, dim) for table, dim in tower.table_dims(SCHEMA).items()]
        self.tower, self.tables = tower, LocalTables(SCHEMA, tower, self.weights)

    def forward(self, ids, items, lengths, numbers):
        return self.tower(*self.tables(ids, items, lengths, numbers))


def test_each_feature_finds_its_own_table_and_place():
    torch.manual_seed(0)
    tower = Tower(embedding_dim=2, init_std=1)
    tower.itemised = {2: 3, 3: 4}
    scorer, (ids, [items], [lengths], numbers) = Scorer(tower), make_batch(6)
    embeddings, values, seen, user = scorer.tables(ids, [items], [lengths], numbers)

    shared, price, users = scorer.weights
    means = torch.stack([part.mean(0) for part in shared[items].split(lengths.tolist())])
    expected = [price[ids[:, 0]], shared[ids[:, 1]], means, users[ids[:, 2]]]
    torch.testing.assert_close(embeddings, torch.stack([rows[:, :2] for rows in expected], dim=1))
    assert torch.equal(values, torch.cat([numbers, torch.ones(6, 3)], dim=1))
    assert torch.equal(seen.vectors, shared[items])
    assert torch.equal(seen.owners.bincount(), lengths)
    assert torch.equal(user.vectors, expected[3])


@pytest.mark.parametrize("name", ["afn", "can"])
def test_a_plain_tower_exports_with_a_dynamic_batch_and_scores_as_its_tuned_form(name):
    """These two have tuned layers of their own. test_every_tower.py exports them all, on to ONNX."""
    pairs = ["pairs=[[item,seen],[item,user]]"] * (name == "can")
    scorer, rows = Scorer(make_tower(name, *pairs, schema=SCHEMA).float()), {0: Dim("rows")}
    program = export(scorer, make_batch(7), dynamic_shapes=(rows, [{0: Dim("items")}], [rows], rows))
    assert "mkldnn" not in str(program)
    exported = program.module()
    for batch in map(make_batch, (1, 2, 300)):
        torch.testing.assert_close(exported(*batch), tuned(scorer)(*batch), rtol=1e-4, atol=1e-4)
