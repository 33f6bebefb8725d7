"""Each model against its paper's formula, written out row by row and field by field."""

from functools import reduce
from itertools import batched, combinations, product

import pytest
import torch
from torch import cat, relu, tanh

from pipeline.models.can import BIAS_GAIN
from pipeline.models.ops.tuning import tuned
from pipeline.models.schema import Column, Feature, Schema, Table
from pipeline.models.tower import Items, build_tower
from tests.support import TOWERS, settings

ROWS, FIELDS, DIM, GAIN, LINEAR_GAIN = 6, 5, 3, 0.7, 1.3
COLUMNS = [
    Column("seen", True),
    Column("liked", True),
    Column("item", False),
    Column("user", False),
    Column("x", False),
]
SCHEMA = Schema(
    [Feature(name, "list" if is_list else "id", Table(at, 2)) for at, (name, is_list) in enumerate(COLUMNS)]
)
PAIRS = "pairs=[[item,seen],[user,seen],[item,liked]]"
# Row 2 has no history at all.
LENGTHS = [[3, 1, 0, 7, 2, 1], [1, 4, 0, 1, 1, 2]] + [[1] * ROWS] * 3


def make_tower(name, *overrides, schema=SCHEMA, labels=1):
    chosen = settings(f"towers=[{name}]", *(f"towers.{name}.{one}" for one in overrides)).towers[name]
    small = {
        "embedding_dim": DIM,
        "gain": GAIN,
        "unit_gain": GAIN,
        "linear_gain": LINEAR_GAIN,
        "hidden": [6],
        "maps": [4, 3, 2],
    }
    torch.manual_seed(0)
    tower = build_tower({key: small.get(key, value) for key, value in chosen.items()}, schema, labels).double().eval()
    for weights in tower.parameters():
        weights.data.normal_(0.1, 0.5)
    return tower


def pairs(vectors):
    return list(combinations(vectors, 2))


def deep(tower, *parts):
    return tower.mlp(cat([part.flatten() for part in parts])[None])[0, 0]


def fm(tower, v):
    return sum(a @ b for a, b in pairs(v))


def ffm(tower, v):
    towards = [dict(zip(set(range(FIELDS)) - {i}, v[i].split(DIM), strict=True)) for i in range(FIELDS)]
    return sum(towards[i][j] @ towards[j][i] for i, j in pairs(range(FIELDS)))


def hofm(tower, v):
    return sum(
        reduce(torch.mul, (one.split(DIM)[order - 2] for one in chosen)).sum()
        for order in (2, 3)
        for chosen in combinations(v, order)
    )


def afm(tower, v):
    first, _, second = tower.attention
    scores = [(second.weight[0] @ relu(first.weight @ (a * b) + first.bias)).exp() for a, b in pairs(v)]
    return tower.projection @ sum(score / sum(scores) * a * b for score, (a, b) in zip(scores, pairs(v), strict=True))


def crossnet(tower, v):
    x = first = cat(v)
    for weight, bias in zip(tower.weights, tower.biases, strict=True):
        x = torch.outer(first, x) @ weight + bias + x
    return tower.logit(x)[0]


def cin(tower, v):
    maps, pooled = v, []
    for layer in tower.layers:
        weights = layer.weight.view(-1, len(maps), FIELDS)
        terms = list(product(range(len(maps)), range(FIELDS)))
        maps = [sum(w[i, j] * maps[i] * v[j] for i, j in terms) for w in weights]
        pooled += [one.sum() for one in maps]
    return tower.logit(torch.stack(pooled))[0]


def fibinet(tower, v):
    first, _, second, _ = tower.excitation
    importance = relu(second.weight @ relu(first.weight @ torch.stack([one.mean() for one in v])))
    sides = v, [a * one for a, one in zip(importance, v, strict=True)]
    crossed = [
        (a @ matrix) * b
        for side, matrices in zip(sides, tower.bilinear, strict=True)
        for (a, b), matrix in zip(pairs(side), matrices, strict=True)
    ]
    return deep(tower, *crossed)


def dcnv2(tower, v):
    x = first = cat(v)
    for layer in tower.crosses:
        x = first * (layer.weight @ x + layer.bias) + x
    return tower.logit(x)[0] + deep(tower, *v)


def finalnet(tower, v):
    def block(layers, x):
        for linear, _, norm, _ in batched(list(layers)[:-1], 4, strict=True):
            a, b = (linear.weight @ x + linear.bias).chunk(2)
            x = norm(cat([a, a * b])[None])[0]
        return layers[-1](x)[0]

    gates = [
        sum(g * one for g, one in zip(row, v, strict=True)) + d
        for row, d in zip(tower.gate.weight, tower.gate.bias, strict=True)
    ]
    return (block(tower.gated, cat([*v, *map(torch.mul, v, gates, strict=True)])) + block(tower.plain, cat(v))) / 2


def mixed(gate, x, outputs):
    shares = (gate.weights.weight @ x[0]).exp()
    return sum(share / shares.sum() * output for share, output in zip(shares, outputs, strict=True))


def mmoe(tower, v):
    x = cat(v)[None]
    return tower.heads[0](mixed(tower.gates[0], x, [expert(x) for expert in tower.experts]))[0, 0]


def ple(tower, v):
    own = shared = cat(v)[None]
    for level in tower.levels:
        outputs = [*(expert(own) for expert in level.experts[0]), *(expert(shared) for expert in level.experts[1])]
        own, shared = (
            mixed(level.gates[0], own, outputs),
            len(level.gates) > 1 and mixed(level.gates[1], shared, outputs),
        )
    return tower.heads[0](own)[0, 0]


WITH_LINEAR_PART = {
    "lr": lambda tower, v: 0,
    "fm": fm,
    "ffm": ffm,
    "hofm": hofm,
    "afm": afm,
    "nfm": lambda tower, v: deep(tower, tower.norm(sum(a * b for a, b in pairs(v))[None])),
    "cin": cin,
    "fibinet": fibinet,
    "wide_deep": lambda tower, v: deep(tower, *v),
    "deepfm": lambda tower, v: fm(tower, v) + deep(tower, *v),
    "xdeepfm": lambda tower, v: cin(tower, v) + deep(tower, *v),
}
WITHOUT = {
    "dnn": lambda tower, v: deep(tower, *(one / GAIN for one in v)),
    "ipnn": lambda tower, v: deep(tower, *v, *(a @ b for a, b in pairs(v))),
    "opnn": lambda tower, v: deep(tower, *v, sum(torch.outer(a, b) for a in v for b in v)),
    "crossnet": crossnet,
    "dcnv2": dcnv2,
    "finalnet": finalnet,
    "mmoe": mmoe,
    "ple": ple,
    "dcn": lambda tower, v: crossnet(tower, v) + deep(tower, *v),
}


@pytest.mark.parametrize("name", [name for name in TOWERS if name not in ("afn", "din", "can")])
def test_a_model_follows_its_formula(name):
    tower = make_tower(name)
    embeddings, values = torch.randn(ROWS, FIELDS, tower.embedding_dim).double(), torch.rand(ROWS, FIELDS).double()
    expected = []
    for row, xs in zip(embeddings, values, strict=True):
        scaled = [x * e for x, e in zip(xs, row, strict=True)]
        if name in WITHOUT:
            expected.append(WITHOUT[name](tower, [GAIN * one for one in scaled]))
        else:
            linear = tower.bias[0] + sum(LINEAR_GAIN * one[0] for one in scaled)
            expected.append(linear + WITH_LINEAR_PART[name](tower, [GAIN * one[1:] for one in scaled]))
    torch.testing.assert_close(tower(embeddings, values), torch.stack(expected))


@pytest.mark.parametrize("fields", [1, 2])
@pytest.mark.parametrize("name", [*WITH_LINEAR_PART, *WITHOUT])
def test_a_model_takes_the_fewest_fields_and_no_rows_or_says_why_not(name, fields):
    if (name, fields) == ("fibinet", 1):
        with pytest.raises(ValueError, match="needs two fields"):
            make_tower(name, schema=Schema(SCHEMA.features[:1]))
        return
    tower = make_tower(name, schema=Schema(SCHEMA.features[:fields])).float()
    for rows in (0, 4):
        with torch.autocast("cpu", torch.bfloat16):
            logits = tower.train(rows > 1)(torch.randn(rows, fields, tower.embedding_dim), torch.ones(rows, fields))
        logits.sum().backward()
        assert (logits.shape, logits.dtype, logits.isfinite().all()) == ((rows,), torch.float32, True)


def itemised_case(tower):
    """The tower's logits, and for each row: every field's table rows, and its ordinary vectors."""
    tables = [torch.randn(sum(counts), tower.table_dim(field)).double() for field, counts in enumerate(LENGTHS)]
    by_row = list(zip(*(table.split(counts) for table, counts in zip(tables, LENGTHS, strict=True)), strict=True))
    embeddings = torch.stack([torch.stack([ids[:, :DIM].mean(0).nan_to_num() for ids in row]) for row in by_row])
    items = [Items(tables[field], torch.repeat_interleave(torch.tensor(LENGTHS[field]))) for field in tower.itemised]
    return tower(embeddings, torch.ones(ROWS, FIELDS).double(), *items), zip(by_row, GAIN * embeddings, strict=True)


def test_din_follows_its_formula_whatever_the_other_rows_lengths():
    tower = make_tower("din", PAIRS)
    logits, rows = itemised_case(tower)
    for logit, (ids, v) in zip(logits, rows, strict=True):
        interests = [
            sum((attention(cat([v[target], k, v[target] * k])) * k for k in GAIN * ids[history]), torch.zeros(DIM))
            for (target, history), attention in zip([(2, 0), (3, 0), (2, 1)], tower.attentions, strict=True)
        ]
        torch.testing.assert_close(logit, deep(tower, v, *interests))


@pytest.mark.parametrize("level", ["parameter", "combination", "order"])
@pytest.mark.parametrize("form", [lambda tower: tower, tuned], ids=["plain", "tuned"])
def test_can_follows_its_formula_whatever_the_other_rows_lengths(level, form):
    unit = "feed_dim=4", "unit=[3,2]", "orders=3", f"independence={level}"
    tower = form(make_tower("can", "pairs=[[item,seen],[user,seen],[item,liked],[item,x]]", *unit))
    size = (4 * 3 + 3 + 3 * 2 + 2) * (3 if level == "order" else 1)
    is_shared = level == "parameter"
    # Target, other field, and which of its p and of its x each takes.
    uses = [(2, 0, 0, 0), (3, 0, 0, 1), (2, 1, 1, 0), (2, 4, 2, 0)]
    extra = [4, 4, size, size, 4] if is_shared else [8, 4, 3 * size, size, 4]
    assert [tower.table_dim(field) - DIM for field in range(FIELDS)] == extra

    logits, rows = itemised_case(tower)
    for logit, (ids, v) in zip(logits, rows, strict=True):
        features = []
        for target, other, which_p, which_x in uses:
            p = ids[target][0, DIM:].split(size)[0 if is_shared else which_p]
            feature = torch.zeros(5).double()
            for row, power in product(ids[other], (1, 2, 3)):
                x = GAIN * row[DIM:].split(4)[0 if is_shared else which_x]
                w1, b1, w2, b2 = (p.chunk(3)[power - 1] if level == "order" else p).split([12, 3, 6, 2])
                first = tanh(x**power @ (GAIN * w1).view(4, 3) + BIAS_GAIN * b1)
                feature += cat([first, tanh(first @ (GAIN * w2).view(3, 2) + BIAS_GAIN * b2)])
            features.append(feature)
        torch.testing.assert_close(logit, deep(tower, v / GAIN, *features))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("can", "[[itme,seen]]", "'itme', which is no column with a field. Did you mean 'item'?"),
        ("can", "[[seen,item]]", "the list 'seen' first"),
        ("din", "[[item,user]]", "'user' as a history, and it is no list"),
    ],
)
def test_pairs_that_do_not_suit_the_data_are_refused(name, given, message):
    with pytest.raises(ValueError, match=message):
        make_tower(name, f"pairs={given}")


@pytest.mark.parametrize("name", TOWERS)
def test_every_tower_has_a_head_for_each_label_and_no_idle_weight(name):
    tower = make_tower(name, *[PAIRS] * (name in ("din", "can")), labels=3)
    items = [Items(torch.randn(ROWS, width).double(), torch.arange(ROWS)) for width in tower.itemised.values()]
    logits = tower(torch.randn(ROWS, FIELDS, tower.embedding_dim).double(), torch.rand(ROWS, FIELDS).double(), *items)
    logits.sum().backward()
    assert (logits.shape, len(logits.T.unique(dim=0))) == ((ROWS, 3), 3)
    assert all(weights.grad is not None for weights in tower.parameters() if weights.requires_grad)
