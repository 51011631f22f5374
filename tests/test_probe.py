"""Whatever the model, a measure is of the plain loss, and leaves the user's objects alone."""

import copy
import gc
import os
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import flatspeed as fs
from flatspeed.measures.derivatives import differentiable, hessian_times
from flatspeed.measures.examine import examine

pytestmark = pytest.mark.filterwarnings("error::flatspeed.core.errors.FlatspeedWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Net(nn.Module):
    "Two layers, and any function of them as the forward pass."

    def __init__(self, function=lambda net, x: net.b(net.a(x).tanh()), **more):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 5), nn.Linear(5, 3), function
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def labelled(count=24):
    return torch.randn(count, 4), torch.arange(count) % 3


def explicit_hessian(loss, weights):
    def flat(parts):
        return torch.cat(
            [(torch.view_as_real(part.resolve_conj()) if part.is_complex() else part).flatten() for part in parts]
        )

    gradient = flat(torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True))
    return torch.stack(
        [flat(torch.autograd.grad(g, weights, retain_graph=True, materialize_grads=True)) for g in gradient]
    )


def assert_measures(loss, weights, model, data, **options):
    "The probe's loss and Hessian are those of `loss`."
    hessian = explicit_hessian(loss, list(weights))
    with examine(model, data, **options) as probe, differentiable(probe, twice=True):
        assert probe.whole().loss == pytest.approx(loss.item(), rel=1e-4) and not probe.fault
        vector, batches = probe.gaussian(), list(probe.sample(probe.examples))
        shares = np.array([probe.weight(batch) for batch in batches])
        found = sum(
            hessian_times(probe, batch, vector) * share
            for batch, share in zip(batches, shares / shares.sum(), strict=True)
        )
    assert (found - hessian @ vector).norm() < 2e-3 * (hessian @ vector).norm()
    return probe


class Merging(nn.Linear):
    "An adapter that evaluation mode adds to the frozen weight, as in loralib."

    def __init__(self):
        super().__init__(4, 3)
        self.weight.requires_grad_(False)
        self.down, self.up, self.merged = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(3, 2) / 4), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (self.up @ self.down) * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ (self.up @ self.down).T)


@pytest.mark.parametrize("training", [True, False])
def test_an_adapter_that_merges_is_measured_and_left_alone(training):
    model, (x, y) = Merging(), labelled()
    plain = copy.deepcopy(model)
    before = copy.deepcopy(model.train(training).state_dict())
    assert_measures(F.cross_entropy(plain(x), y), [plain.bias, plain.down, plain.up], model, (x, y))
    assert all(map(torch.equal, model.state_dict().values(), before.values())) and model.merged != training


class Opening(Dataset):
    "Opens its file late, augments with its own generator, and cleans up after itself."

    def __init__(self, path):
        self.path, self.file, self.noise, self.lock = path, None, np.random.default_rng(0), threading.Lock()
        path.write_bytes(bytes(range(96)))

    def __len__(self):
        return 24

    def __getitem__(self, row):
        self.file = self.file or os.open(self.path, os.O_RDONLY)
        return torch.tensor(list(os.pread(self.file, 4, 4 * row))) / 96 + self.noise.normal() / 9, row % 3

    def __del__(self):
        self.path.unlink()


@pytest.mark.parametrize("objective", [None, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])])
def test_a_loader_and_its_data_set_are_left_alone(tmp_path, objective):
    loader = DataLoader(dataset := Opening(tmp_path / "rows"), 8, shuffle=True, generator=torch.Generator())
    states = dataset.noise.bit_generator.state, loader.generator.get_state().tolist()
    with examine(Net(), loader, objective=objective) as probe:
        assert probe.whole().examples == 24
    del probe
    gc.collect()
    assert dataset.file is None and dataset.path.exists()
    assert states == (dataset.noise.bit_generator.state, loader.generator.get_state().tolist())


@pytest.mark.parametrize("objective", [None, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])])
def test_a_model_that_writes_to_its_input_or_its_buffers(objective):
    def forward(net, x):
        net.scale.mul_(0.5)
        return net.b(net.a(x.mul_(2)).tanh()) * net.scale

    model, (x, y) = Net(forward, scale=nn.Buffer(torch.ones(()))), labelled()
    plain, before = copy.deepcopy(model), x.clone()
    assert_measures(F.cross_entropy(plain(x.clone()), y), plain.parameters(), model, (x, y), objective=objective)
    assert torch.equal(x, before) and model.scale == 1


ORIGINAL = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": lambda _, batch: F.cross_entropy(ORIGINAL(batch[0]), batch[1])},
        {"loss_fn": lambda output, y: F.cross_entropy(output, y) + ORIGINAL[1].weight.square().sum()},
    ],
)
def test_a_loss_that_uses_the_original_is_refused_before_it_runs(options):
    with pytest.raises(fs.FlatspeedError, match="original model.*objective="):
        fs.measure(ORIGINAL, labelled(), **options)
    assert ORIGINAL[0].num_batches_tracked == 0 and not ORIGINAL[0].running_mean.any()


def test_a_closure_over_the_model_follows_the_copy():
    model, (x, y) = Net(), labelled()

    def penalised(output, y):
        return F.cross_entropy(output, y) + model.a.weight.square().sum()

    assert_measures(penalised(model(x), y), model.parameters(), model, (x, y), loss_fn=penalised)


def contrastive(output, targets):
    return F.cross_entropy(output @ targets.T, torch.arange(len(output)))


def dice(output, targets):
    return 1 - 2 * (output.sigmoid() * targets).sum() / (output.sigmoid() + targets).sum()


@pytest.mark.parametrize("loss_fn", [contrastive, dice, lambda output, targets: F.mse_loss(output, targets).sqrt()])
@pytest.mark.parametrize("wrap", [lambda loader: loader, list, iter])
def test_a_loss_of_the_whole_batch_keeps_the_users_batches(loss_fn, wrap):
    model, loader = Net(), DataLoader(TensorDataset(torch.randn(20, 4), torch.rand(20, 3)), 8)
    loss = sum(loss_fn(model(x), y) * len(y) for x, y in loader) / 20
    probe = assert_measures(loss, model.parameters(), model, wrap(loader), loss_fn=loss_fn, task="regression")
    assert probe.attrs["batch_size"] == 8


class TimeFirst(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def test_tensors_whose_rows_are_no_examples_stay_whole_or_are_refused():
    model, x, y = TimeFirst(2, 2), torch.randn(70, 3, 2), torch.randn(70, 3, 2)
    loss = F.mse_loss(model(x), y)
    assert_measures(loss, model.parameters(), model, (x, y))
    with examine(model, [(x, y), (x, y)]) as probe:
        assert probe.whole().loss == pytest.approx(loss.item())
    with pytest.raises(fs.FlatspeedError, match="order matters.*objective="):
        fs.measure(model, (x, y), batch_size=8)
    with pytest.raises(fs.FlatspeedError, match="batch_size=.*objective="):
        fs.measure(Net(), (torch.randn(5000, 4), torch.randn(5000, 3)), loss_fn=contrastive, task="regression")


def test_a_head_of_zeros_hides_no_dependence_between_rows():
    model = Net(lambda net, x: net.b(net.a(x).cumsum(0)))
    nn.init.zeros_(model.b.weight)
    with examine(model, labelled()) as probe:
        assert not probe.rowwise


def padded(examples):
    return nn.utils.rnn.pad_sequence([x for x, _ in examples], batch_first=True), torch.tensor([y for _, y in examples])


@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_padding_that_the_model_sees_is_the_loaders_own(wrap):
    model = Net(lambda net, x: net.b(net.a(x).tanh().mean(1)))
    loader = DataLoader([(torch.randn(1 + row, 4), row % 3) for row in range(12)], 3, collate_fn=padded)
    assert_measures(sum(F.cross_entropy(model(x), y) for x, y in loader) / 4, model.parameters(), model, wrap(loader))


def test_a_loader_that_changes_its_batches_is_taken_at_its_word():
    class Scaling(DataLoader):
        def __iter__(self):
            return ((3 * x, y) for x, y in super().__iter__())

    model, (x, y) = Net(), labelled()
    assert_measures(
        F.cross_entropy(model(3 * x), y), model.parameters(), model, Scaling(TensorDataset(x, y), 8, shuffle=True)
    )


@pytest.mark.parametrize(
    ("pack", "loss_fn", "rowwise"),
    [
        (lambda h: (h, h.exp()), lambda o, y: F.cross_entropy(o[0], y) + o[1].mean(), True),
        (lambda h: (h, h.var()), lambda o, y: F.cross_entropy(o[0], y) + o[1], False),
        (lambda h: {"score": h, "gate": h.sin()}, lambda o, y: F.cross_entropy(o["score"] * o["gate"], y), True),
        (lambda h: torch.distributions.Categorical(logits=h), lambda o, y: -o.log_prob(y).mean(), False),
    ],
)
def test_the_loss_gets_the_whole_output(pack, loss_fn, rowwise):
    model, (x, y) = Net(lambda net, x: pack(net.b(net.a(x).tanh()))), labelled()
    loss = loss_fn(model(x), y)
    assert assert_measures(loss, model.parameters(), model, (x, y), loss_fn=loss_fn).rowwise == rowwise
    history = fs.fit(model, (x, y), torch.optim.SGD(model.parameters(), 0), epochs=1, loss_fn=loss_fn, device="cpu")
    assert history.train_loss[0] == pytest.approx(loss.item())


def test_a_list_of_inputs():
    model, (x, y), extra = Net(lambda net, x: net.b(net.a(x[0]).tanh() * x[1])), labelled(), torch.randn(24, 5)
    loader = DataLoader([([a, b], c) for a, b, c in zip(x, extra, y, strict=True)], 7)
    for data in (loader, list(loader), ([x, extra], y)):
        assert assert_measures(F.cross_entropy(model([x, extra]), y), model.parameters(), model, data).rowwise


class FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sine", [FirstOrder.apply, partial(checkpoint, torch.sin, use_reentrant=True)])
def test_a_difference_stands_in_for_a_missing_second_derivative(sine, dtype):
    model, (x, y) = Net(lambda net, x: net.b(net.sine(net.a(x)).relu()), sine=torch.sin).to(dtype), labelled(200)
    loss, model.sine = F.cross_entropy(model(x.to(dtype)), y), sine
    assert assert_measures(loss, model.parameters(), model, (x, y)).checked["hessian"].dtype == torch.float64


def test_a_loss_with_no_second_derivative():
    model, x, y = Net(), torch.randn(6, 7, 4), torch.randint(1, 3, (6, 2))

    def ctc(model, batch):
        return F.ctc_loss(model(batch[0]).log_softmax(2).transpose(0, 1), batch[1], [7] * 6, [2] * 6)

    def along(distance):
        twin = copy.deepcopy(model).double()
        nn.utils.vector_to_parameters((probe.centre + distance * vector).double(), twin.parameters())
        return ctc(twin, (x.double(), y)).item()

    with examine(model, (x, y), objective=ctc) as probe, differentiable(probe):
        found = hessian_times(probe, probe.batch(), vector := probe.gaussian()) @ vector
    assert found.item() == pytest.approx((along(0.01) - 2 * along(0) + along(-0.01)) / 1e-4, rel=0.01)


@pytest.mark.parametrize("between", [torch.relu, lambda h: h + (h.round() - h).detach(), lambda h: h.float().tanh()])
def test_autograd_is_kept_where_a_difference_is_no_judge(between):
    model, (x, y) = Net(lambda net, x: net.b(between(net.a(x)))), labelled()
    assert assert_measures(F.cross_entropy(model(x), y), model.parameters(), model, (x, y)).checked["hessian"] is None


def test_a_compiled_block_runs_plainly():
    model, (x, y) = Net(), labelled()
    loss, model.a = F.cross_entropy(model(x), y), torch.compile(model.a, backend="aot_eager")
    assert_measures(loss, model.parameters(), model, (x, y))


def test_complex_weights_count_as_two_real_ones():
    model = Net(
        lambda net, x: net.b((net.a(x) * net.phase).abs()), phase=nn.Parameter(torch.randn(5, dtype=torch.cfloat))
    )
    x, y = labelled()
    assert_measures(F.cross_entropy(model(x), y), model.parameters(), model, (x, y))
    found = fs.measure(model, (x, y), measures=["weight_norm", "loss_sensitivity"], budget=8192)
    assert found.weight_norm**2 == pytest.approx(
        sum(weight.abs().square().sum().item() for weight in model.parameters())
    )
    assert found.loss_sensitivity == pytest.approx(F.cross_entropy(model(x), y).item(), rel=0.02)


def test_weights_that_the_loss_or_autograd_ignores_give_nan():
    with pytest.warns(fs.FlatspeedWarning, match="do not move the loss"):
        found = fs.measure(
            Net(spare=nn.Linear(2, 2)), labelled(), parameters="spare.*", measures=["hessian_trace", "weight_norm"]
        )
    assert np.isnan(found.hessian_trace) and found.weight_norm > 0
    with pytest.warns(fs.FlatspeedWarning, match="no gradient for a.weight, a.bias"):
        assert (
            fs.measure(Net(lambda net, x: net.b(net.a(x).detach())), labelled(), measures="hessian_trace").isna().all()
        )


@pytest.mark.parametrize(
    "noise",
    [
        lambda net, x: torch.randn_like(x),
        lambda net, x: torch.from_numpy(np.random.randn(*x.shape)).float(),
        lambda net, x: torch.randn(x.shape, generator=net.own),
        lambda net, x: torch.rand(len(x), 1) < 0.02,
    ],
)
def test_a_models_own_noise_belongs_to_the_batch(noise):
    with examine(Net(lambda net, x: net.b(net.a(x + noise(net, x))), own=torch.Generator()), labelled(500)) as probe:
        batches = [probe.batch() for _ in range(5)]
        assert [probe.loss(batch) for batch in batches] == [probe.loss(batch) for batch in batches] and probe.rowwise


def test_a_state_that_cannot_be_put_back_is_refused():
    def remembering(net, x):
        net.last = net.last + net.a(x).mean(0)
        return net.b(net.a(x) + net.last)

    with pytest.raises(fs.FlatspeedError, match="keeps a state.*objective="):
        fs.measure(Net(remembering, last=0), labelled())


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Softmax(1)])
def test_probabilities_are_not_taken_for_logits(last):
    body, (x, y) = Net(), labelled()
    y = y if isinstance(last, nn.Softmax) else torch.rand(24, 3) < 0.5
    options = {"measures": ["margin", "loss_sensitivity", "value_sensitivity"], "budget": 8192}
    np.testing.assert_allclose(*(fs.measure(net, (x, y), **options) for net in (body, nn.Sequential(body, last))), 1e-3)


def test_sorted_targets_are_judged_from_end_to_end():
    x, y = torch.randn(600, 4), torch.cat([torch.zeros(400), 3 * torch.rand(200)])
    assert fs.measure(nn.Linear(4, 1), TensorDataset(x, y), measures="weight_norm").attrs["task"] == "regression"


def test_an_inferred_task_must_give_the_models_own_loss():
    class Balanced(Net):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            return {"logits": logits} | (
                {} if labels is None else {"loss": F.cross_entropy(logits, labels) + logits.var()}
            )

    model, batch = Balanced(), dict(zip(("x", "labels"), labelled(), strict=True))
    with pytest.raises(fs.FlatspeedError, match="own loss.*task='classification'.*objective="):
        fs.measure(model, batch)
    assert_measures(model(**batch)["loss"], model.parameters(), model, batch, objective=lambda net, b: net(**b)["loss"])


def test_an_objective_that_differentiates_by_the_input():
    def residual(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().mean()

    model, x = Net(), torch.randn(24, 4)
    assert_measures(residual(model, x.clone()), model.parameters(), model, x, objective=residual)
    assert (
        fs.measure(model, x, objective=residual, measures="loss_std", budget=4096).loss_std > 0 and not x.requires_grad
    )


def test_an_objective_weighs_a_short_last_batch_as_a_task_does():
    model, (x, y) = Net(), labelled(21)
    loader, loss = DataLoader(TensorDataset(x, y), 8, shuffle=True), F.cross_entropy(model(x), y)
    for data, size in [(loader, None), (list(loader), None), ((x, y), None), ((x, y), 8), (loader.dataset, 8)]:
        options = {"objective": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), "batch_size": size}
        probe = assert_measures(loss, model.parameters(), model, data, **options)
    with examine(model, probe.excerpt(16), **options) as again:
        assert again.whole().examples in (13, 16)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (labelled(), {"objective": lambda model, batch: 1.0}, "one number, not float"),
        (labelled(), {"objective": lambda model, batch: model(batch[0])}, r"shape \(24, 3\)"),
        (labelled(), {"objective": lambda model, batch: model(batch)}, "fails on the first batch.*TypeError"),
        (labelled(), {"objective": print, "loss_fn": F.mse_loss}, "takes the place of"),
        (TensorDataset(*labelled()), {"objective": print}, "no batches of its own"),
        ([], {"objective": print}, "is empty"),
        (torch.zeros(8, 4), {}, "objective="),
        (DataLoader(TensorDataset(*labelled(), torch.zeros(24))), {}, "objective="),
        ((torch.zeros(7, 8, 4), torch.zeros(8)), {}, "objective="),
    ],
)
def test_bad_input_names_its_cause(data, options, message):
    with pytest.raises(fs.FlatspeedError, match=message):
        fs.measure(Net(), data, **options)


@pytest.mark.parametrize("whole", [False, True])
def test_every_measure_of_the_loss_takes_an_objective_or_a_whole_output(whole):
    model, (x, y) = Net(), labelled(32)
    data, names = DataLoader(TensorDataset(x, y), 8), ["loss_sensitivity", "hessian_eigenvalue"]
    options = {"objective": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])}
    expected = fs.measure(model, data, measures=names, batch_size=8, budget=1024)
    if whole:
        model.function = lambda net, x: (h := net.b(net.a(x).tanh()), h.std())
        options = {"loss_fn": lambda output, y: F.cross_entropy(output[0], y) + 0 * output[1]}
    found = fs.measure(model, data, measures=[*names, "loss_std", "hessian_trace"], budget=1024, **options)
    np.testing.assert_allclose(found[names], expected[names], rtol=0.02)
    assert found.loss_std > 0 and found.hessian_trace > 0
    assert len(fs.measure_layers(model, data, measures="weight_norm", **options)) == 2


def test_each_example_has_its_own_score():
    model, (x, y) = Net(), labelled()
    y[::5], weight = -100, torch.tensor([1.0, 2.0, 5.0])
    with examine(model, (x, y), loss_fn=nn.CrossEntropyLoss(weight)) as probe:
        batch = probe.batch()
        for context in (torch.no_grad, torch.enable_grad):
            with context():
                losses, weights = probe.by_example(batch)
            torch.testing.assert_close(losses, F.cross_entropy(model(x), y, reduction="none")[batch.rows])
            assert weights.tolist() == [0 if label < 0 else weight[label] for label in y[batch.rows]]


@pytest.mark.parametrize(
    ("shape", "targets", "options"),
    [
        ((6, 3, 2, 2), lambda: torch.randint(3, (6, 2, 2)), {"task": "segmentation"}),
        ((6, 4, 3), lambda: torch.randint(3, (6, 4)), {"task": "causal_lm"}),
        ((6, 3), lambda: torch.rand(6, 3).softmax(1), {"task": "classification"}),
        ((6, 3), lambda: torch.arange(6) % 3, {"loss_fn": nn.CrossEntropyLoss(label_smoothing=0.1)}),
        ((6, 3), lambda: torch.rand(6, 3) < 0.5, {"task": "multilabel"}),
        ((6, 3), lambda: torch.rand(6, 3) < 0.5, {"task": "binary"}),
        ((6, 3), lambda: torch.randn(6, 3), {}),
        ((6, 3), lambda: torch.randn(6), {"loss_fn": lambda output, y: F.l1_loss(output.sum(1), y)}),
    ],
)
def test_an_examples_score_is_that_of_a_batch_of_one(shape, targets, options):
    with examine(nn.PReLU(), (torch.randn(shape), targets()), **options) as probe:
        batch = probe.batch()
        singles = [probe.take(row) for row in batch.rows.split(1)]
        for kind in ["loss", "error"][: 1 + probe.has_error]:
            scores, weights = probe.by_example(batch, kind)
            torch.testing.assert_close(scores, torch.cat([probe.scores(each, [kind]) for each in singles]))
            assert weights.tolist() == [probe.weight(each, kind) for each in singles]


@pytest.mark.parametrize("measures", [None, "hessian_eigenvalue"])
def test_the_checks_forward_under_a_tenth_of_the_examples(measures):
    seen, model, x = [], Net(), torch.randn(64, 4)
    data = x, model(x).argmax(1)
    model.register_forward_pre_hook(lambda module, inputs: seen.append(len(inputs[0])))
    fs.measure(model, data, measures=measures, budget=8192)
    assert 0 < sum(size for size in seen if size <= 4) < 0.1 * sum(seen)
