"""The Hessian's measures, its spectrum and the table by layer, against a Hessian from differences of the gradient."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from scipy.integrate import trapezoid
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatspeed as fs
from flatspeed.measures import hessian as hessian_module
from flatspeed.measures.derivatives import differentiable, hessian_times
from flatspeed.measures.examine import examine

BOTH = ["hessian_eigenvalue", "hessian_trace"]


def explicit(model, loss):
    "The Hessian of `loss(model)`. It uses no second derivative of PyTorch's."
    model = copy.deepcopy(model).double().eval()
    weights = list(model.parameters())
    centre = nn.utils.parameters_to_vector(weights).detach()

    def gradient(point):
        nn.utils.vector_to_parameters(point, weights)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss(model), weights)])

    steps = 1e-5 * torch.eye(len(centre)).double()
    return torch.stack([(gradient(centre + step) - gradient(centre - step)) / 2e-5 for step in steps]).numpy()


def classifier():
    torch.manual_seed(1)
    x = torch.randn(90, 4)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double(), x.double(), x[:, :3].argmax(1)


def padded():
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).double(), torch.randint(5, (64, 12))
    tokens[:32, 0] = 0
    labels = tokens.clone()
    labels[:32, 1:] = -100
    options = {"batch_size": 8, "task": "classification"}
    return model, (tokens, labels), lambda net: F.cross_entropy(net(tokens).flatten(0, 1), labels.flatten()), options


def weighted():
    model, x, y = classifier()
    order, loss_fn = y.argsort(stable=True), nn.CrossEntropyLoss(weight=torch.tensor([10.0, 1, 1]).double())
    return model, (x[order], y[order]), lambda net: loss_fn(net(x), y), {"loss_fn": loss_fn}


def normed(norm=nn.utils.parametrizations.weight_norm):
    model, x, y = classifier()
    model[0] = norm(model[0])
    return model, (x, y), lambda net: F.cross_entropy(net(x), y), {}


@pytest.mark.parametrize(("case", "top"), [(padded, 1.205), (weighted, 1.352), (normed, 0.876)])
def test_the_hessian_is_that_of_the_whole_datas_loss(case, top):
    model, data, loss, options = case()
    exact = np.linalg.eigvalsh(explicit(model, loss))
    found = fs.measure(model, data, measures=BOTH, **options)
    assert found.hessian_eigenvalue == pytest.approx(top, abs=5e-4)
    assert found[BOTH].tolist() == pytest.approx([exact[-1], exact.sum()], rel=1e-7)
    assert fs.spectrum(model, data, probes=1, steps=20, **options).eigenvalue.max() == pytest.approx(exact[-1])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_the_older_weight_norm():
    model, data, _, _ = normed(nn.utils.weight_norm)
    assert fs.measure(model, data, measures=BOTH[0]).iloc[0] == pytest.approx(0.876, abs=5e-4)


@pytest.mark.parametrize("case", [padded, weighted])
def test_the_worst_case_does_not_depend_on_the_batches(case):
    model, data, _, options = case()
    parts = fs.measure(model, data, measures="worst_case_sharpness", **options)
    whole = fs.measure(model, data, measures="worst_case_sharpness", **options | {"batch_size": 90})
    assert parts.iloc[0] == pytest.approx(whole.iloc[0], rel=1e-5)


def test_the_worst_case_is_not_the_nearest_local_maximum():
    "The loss rises first towards +1, and furthest towards -1."

    def tilted(model, x):
        return (0.01 * model(x) + model(x) ** 2 - 0.5 * model(x) ** 3).mean()

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    found = fs.measure(model, [torch.ones(4, 1)] * 2, objective=tilted, measures="worst_case_sharpness", rho=1)
    assert found.worst_case_sharpness == pytest.approx(1.49)


@pytest.mark.parametrize("case", [weighted, normed])
def test_the_gauss_newton_matrix_is_the_hessian_of_the_linearised_model(case):
    model, (x, y), _, options = case()
    weights, loss_fn = dict(model.named_parameters()), options.get("loss_fn", F.cross_entropy)
    parts = torch.autograd.functional.jacobian(
        lambda *each: torch.func.functional_call(model, dict(zip(weights, each, strict=True)), x), (*weights.values(),)
    )
    jacobian = torch.cat([part.flatten(2) for part in parts], 2)
    start = torch.zeros(jacobian.shape[2]).double()
    matrix = torch.autograd.functional.hessian(lambda step: loss_fn(model(x).detach() + jacobian @ step, y), start)
    found = fs.measure(model, (x, y), measures="gauss_newton_eigenvalue", **options)
    assert found.iloc[0] == pytest.approx(np.linalg.eigvalsh(matrix.numpy())[-1], rel=1e-7)


@pytest.mark.parametrize("loss_fn", [nn.CrossEntropyLoss(), nn.MSELoss()])
def test_the_gauss_newton_eigenvalue_against_curvlinops(loss_fn):
    curvlinops = pytest.importorskip("curvlinops")
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 2), nn.Flatten(), nn.Linear(12, 4)
    model, x = nn.Sequential(*layers).double().eval(), torch.randn(40, 2, 5, 5).double()
    y = torch.randn(40, 4).double() if isinstance(loss_fn, nn.MSELoss) else torch.arange(40) % 4
    operator = curvlinops.GGNLinearOperator(model, loss_fn, list(model.parameters()), [(x, y)])
    matrix = operator @ torch.eye(operator.shape[0]).double()
    found = fs.measure(model, (x, y), loss_fn=loss_fn, measures="gauss_newton_eigenvalue")
    assert found.iloc[0] == pytest.approx(np.linalg.eigvalsh(matrix.numpy())[-1], rel=1e-7)


def test_the_gauss_newton_eigenvalue_under_an_objective():
    class WithLoss(nn.Sequential):
        def forward(self, x, y):
            return {"logits": (logits := super().forward(x)), "loss": F.cross_entropy(logits, y)}

    def penalised(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model[0].weight.square().sum()

    (model, x, y), name = classifier(), "gauss_newton_eigenvalue"
    own = fs.measure(WithLoss(*model), [(x, y)], objective=lambda model, batch: model(*batch)["loss"], measures=name)
    assert own[name] == pytest.approx(fs.measure(model, (x, y), measures=name)[name])
    with pytest.warns(fs.FlatspeedWarning, match="no Gauss-Newton part"):
        assert fs.measure(model, [(x, y)], objective=penalised, measures=name).isna().all()


def test_a_close_second_eigenvalue_is_not_taken_for_the_first():
    torch.manual_seed(0)
    curvatures = torch.cat([torch.tensor([1, 0.93]), 0.3 / torch.arange(1, 99)])
    x = torch.linalg.qr(torch.randn(128, 100))[0] * (64 * curvatures).sqrt()
    for seed in range(10):
        found = fs.measure(nn.Linear(100, 1, bias=False), (x, x[:, 0]), measures=BOTH[0], seed=seed)
        assert found.iloc[0] == pytest.approx(1, rel=1e-4)


def test_random_batches_weigh_what_counts_in_them():
    model, data, loss, options = padded()
    found = fs.measure(model, data, measures="hessian_trace", **options | {"batch_size": 1, "budget": 1_500})
    assert 0 < abs(found.hessian_trace - explicit(model, loss).trace()) < 3 * found.hessian_trace_se


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class OneByOne(nn.Sequential):
    def forward(self, x):
        return torch.vmap(super().forward)(x[:, None])[:, 0]


@pytest.mark.parametrize(
    ("container", "options", "parameters"),
    [
        (nn.Sequential, {"stride": 2, "padding": 1}, None),
        (nn.Sequential, {"dilation": 2, "groups": 2, "bias": False}, None),
        (nn.Sequential, {"padding": "same"}, None),
        (nn.Sequential, {"padding": 1, "padding_mode": "reflect"}, None),
        (nn.Sequential, {}, "0.*"),
        (nn.Sequential, {}, ["1.*", "3.bias"]),
        (nn.Sequential, {}, "3.weight"),
        (Recomputed, {}, None),
        (OneByOne, {}, None),
    ],
)
def test_quickened_convolutions_give_pytorchs_products(container, options, parameters):
    torch.manual_seed(0)
    first = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.SiLU(inplace=container is not Recomputed)
    model = container(*first, nn.Conv2d(4, 2, 3, **options), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    for each in (
        (*model[1].parameters(), model[1].running_mean, model[1].running_var) if container is nn.Sequential else ()
    ):
        each.data.uniform_(0.5, 2)
    data, products = (torch.randn(6, 2, 7, 8), torch.arange(6) % 2), []
    for twice in (False, True):
        with examine(model, data, parameters=parameters) as subject, differentiable(subject, twice=twice):
            products.append(hessian_times(subject, subject.batch(), subject.gaussian()))
    assert products[0].norm() > 0.001
    torch.testing.assert_close(*products, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("work", "error"), [(5e6, 1e-4), (1e12, 1e-2)], ids=["cheap", "costly"])
def test_the_top_eigenvalue_in_float32(seed, work, error, monkeypatch):
    monkeypatch.setattr(hessian_module, "CALL_WORK", work)
    torch.manual_seed(seed)
    x = torch.randn(200, 100)
    x[:, 0] = x[seed] = 0
    x[seed, 0] = 30 * (seed % 2)  # A steep direction that only one example has.
    found = fs.measure(nn.Linear(100, 1, bias=False), (x, x[:, 1]), measures=BOTH[0], task="regression", seed=seed)
    assert found.iloc[0] == pytest.approx(np.linalg.eigvalsh((x.double().T @ x.double()).numpy() / 100)[-1], rel=error)


def test_restarts_reach_the_same_eigenvalue(monkeypatch):
    model, data, _, options = weighted()
    monkeypatch.setattr(hessian_module, "BASIS", 4)
    assert fs.measure(model, data, measures=BOTH[0], **options).iloc[0] == pytest.approx(1.352, abs=5e-4)
    monkeypatch.setattr(hessian_module, "PRODUCTS", 4)
    with pytest.warns(fs.FlatspeedWarning, match="did not settle"):
        assert fs.measure(model, data, measures=BOTH[0], **options).isna().all()


def test_a_second_derivative_that_is_not_symmetric_is_not_used():
    class Lopsided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            ctx.save_for_backward(first, second)
            return first * second

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[1].detach(), gradient * ctx.saved_tensors[0]

    class Gate(nn.Module):
        def forward(self, x):
            return Lopsided.apply(*x.chunk(2, 1))

    model, x, y = classifier()
    model = nn.Sequential(model[0], Gate())
    exact = np.linalg.eigvalsh(explicit(model, lambda net: F.cross_entropy(net(x), y)))[-1]
    assert fs.measure(model, (x, y), measures=BOTH[0]).iloc[0] == pytest.approx(exact, rel=1e-4)


def test_the_spectrum_of_a_diagonal_hessian_is_exact():
    scales = torch.tensor([0.0] * 5 + [1] * 3 + [2, 3])
    nodes = fs.spectrum(nn.Linear(10, 1, bias=False), (scales.diag(), torch.zeros(10)), task="regression", probes=2)
    assert nodes.eigenvalue.tolist() == pytest.approx(np.repeat([0, 0.2, 0.8, 1.8], 2), abs=1e-5)
    assert nodes.weight.tolist() == pytest.approx(np.repeat([0.5, 0.3, 0.1, 0.1], 2) / 2, abs=1e-5)
    assert nodes.attrs == {"task": "regression", "parameters": ["weight"], "examples": 10}


def test_the_spectrum_has_the_hessians_moments():
    model, x, y = classifier()
    exact = np.linalg.eigvalsh(explicit(model, lambda net: F.cross_entropy(net(x), y)))
    nodes = fs.spectrum(model, (x, y), steps=3, probes=100, batch_size=90)
    assert nodes.weight.sum() == pytest.approx(1)
    for power in range(1, 6):
        each = (100 * nodes.weight * nodes.eigenvalue**power).groupby(nodes.probe).sum()
        assert abs(each.mean() - (exact**power).mean()) < 3 * each.sem() < (abs(exact) ** power).mean()


def test_the_spectrum_is_seeded_and_plots_with_area_one():
    model, x, y = classifier()
    state, options = torch.get_rng_state(), {"steps": 8, "probes": 2, "parameters": "2.*", "examples": 50}
    nodes = fs.spectrum(model, (x, y), **options)
    assert nodes.equals(fs.spectrum(model, (x, y), **options)) and torch.equal(state, torch.get_rng_state())
    assert nodes.eigenvalue.min() > -1e-12  # The loss is convex in the last layer.
    ax = fs.plot.spectrum(nodes, by="probe", ax=Figure().subplots())
    assert [trapezoid(line.get_ydata(), line.get_xdata()) for line in ax.lines] == pytest.approx([1, 1])
    model[0].bias.data[0] = math.nan
    with pytest.raises(fs.FlatspeedError, match="diverged"):
        fs.spectrum(model, (x, y))


def test_a_layers_row_is_its_block_of_the_hessian():
    model, (x, y), loss, _ = normed()
    matrix = explicit(model, loss)
    blocks = [matrix[:36, :36], matrix[36:, 36:]]

    def moving(model, data):
        return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    table = fs.measure_layers(model, iter([(x[:50], y[:50]), (x[50:], y[50:])]), measures=[*BOTH, moving])
    assert table.layer.tolist() == ["0", "2"] and table.parameters.tolist() == table.moving.tolist() == [36, 21]
    assert table.hessian_trace.tolist() == pytest.approx([block.trace() for block in blocks])
    assert table.hessian_eigenvalue.tolist() == pytest.approx([np.linalg.eigvalsh(block)[-1] for block in blocks])


def test_layers_are_chosen_joined_and_warned_of_once():
    model, x, y = classifier()
    model = nn.Sequential(model, nn.Linear(3, 3).double())
    table = fs.measure_layers(model, (x, y), measures="weight_norm", depth=1, parameters="*.bias")
    assert table.parameters.tolist() == [9, 3] and table.weight_norm[1] == pytest.approx(model[1].bias.norm().item())
    with pytest.warns(fs.FlatspeedWarning, match="3 of the layers") as warned:
        table = fs.measure_layers(model, (x, y), measures="pac_bayes_sharpness")
    assert len(warned) == 1 and table.note.str.contains("own error").all()
    with pytest.raises(fs.FlatspeedError, match="whole model"):
        fs.measure_layers(model, (x, y), measures="margin")
