import pytest
import torch

from pipeline.models import segments
from pipeline.models.ops.tuning import tuned


def with_gradients(function, *inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output, inputs, torch.arange(output.numel()).view_as(output).cos())


@pytest.mark.parametrize("items", [0, 1, 40])
def test_sums_and_gathers_equal_torchs_own_with_their_gradients(items):
    """Some rows are never gathered, and some owners have nothing."""
    torch.manual_seed(items)
    rows, terms = torch.randn(30, 5, requires_grad=True), torch.randn(items, 5, requires_grad=True)
    places, owners = torch.randint(30, (items,)), torch.randint(25, (items,)).sort().values
    order = places.argsort()

    def summed(terms):
        return torch.zeros(26, 3).index_add(0, owners, terms)

    for ours, plain, given in [
        (lambda x: segments.gather(x[:, :3], places, order), lambda x: x[places, :3], rows),
        (lambda x: segments.gather(x, owners), lambda x: x[owners], rows),
        (lambda x: segments.total(x[:, :3], owners, 26), lambda x: summed(x[:, :3]), terms),
        (lambda x: segments.gathered_total(x[:, :3], places, order, owners, 26), lambda x: summed(x[places, :3]), rows),
    ]:
        torch.testing.assert_close(with_gradients(ours, given), with_gradients(plain, given))


@pytest.mark.parametrize("slope", [0.25, 0.0, -0.5])
def test_the_tuned_prelu_equals_the_plain_one(slope):
    torch.manual_seed(0)
    inputs, found = torch.randn(50, 7, requires_grad=True), []
    for layer in (torch.nn.PReLU(init=slope), tuned(torch.nn.PReLU(init=slope))):
        found.append(with_gradients(lambda inputs, _, layer=layer: layer(inputs), inputs, layer.weight))
    torch.testing.assert_close(*found)
