"""`torch.distributed.checkpoint`, and two DDP ranks. Run as a script, this file is one of those ranks."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from test_optim import BASES, Run, X, Y, network, same
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from flatspeed import FlatspeedError
from flatspeed.optim import SAM, BasinHopping

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = ["psgld", "nig", "nim", "sam", "model-metropolis", "no-objective"]


def state_of(run, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer, **options), strict=True))


def load(run, state, **options):
    set_state_dict(
        run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], **options
    )


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("base", ["sgd", "adamw"])
def test_a_distributed_checkpoint_resumes_bit_for_bit_within_a_hop(name, base, tmp_path):
    dcp.save(state_of(Run(name, base=base).train(5)), checkpoint_id=tmp_path)
    resumed = Run(name, base=base, seed=99)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    load(resumed, state)
    same(resumed.train(start=5), Run(name, base=base).train())


@pytest.mark.parametrize("name", KINDS[1:])
def test_asking_for_the_state_of_a_stateless_base_is_no_step(name, monkeypatch):
    monkeypatch.setitem(BASES, "stateless", lambda params: torch.optim.SGD(params, lr=0.1))
    run = Run(name, base="stateless")
    for step in range(9):
        run.train(step + 1, step).optimizer.zero_grad()
        state_of(run)
    same(run, Run(name, base="stateless").train())


def test_a_full_state_loads_and_a_flattened_one_is_refused():
    stopped, resumed = Run("no-objective").train(5), Run("no-objective", seed=99)
    full, flat = (
        StateDictOptions(full_state_dict=True, cpu_offload=True),
        StateDictOptions(flatten_optimizer_state_dict=True),
    )
    with pytest.raises(FlatspeedError, match="flatten_optimizer_state_dict"):
        load(resumed, state_of(stopped, options=flat), options=flat)
    load(resumed, state_of(stopped, options=full), options=full)
    same(resumed.train(start=5), Run("no-objective").train())


CASES = {
    "objective": {"accept": "monotonic"},
    "closure": {"objective": None},
    "printed": {"perturb": "gradient", "against": "perturbed", "radius": 5.0, "tolerance": 0.3},
    "sam": None,
}


def train(case, rows, *, seed=0, wrap=lambda model: model, **changes):
    "The weights and the count of rejections, after training on these examples."
    model = wrap(network(norm=False).double())
    base = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def loss():
        return F.cross_entropy(model(X[rows].double()), Y[rows])

    def closure():
        base.zero_grad()
        (value := loss()).backward()
        return value

    if CASES[case] is None:
        optimizer = SAM(base, model=model)
    else:
        options = {"radius": 1.0, "local_steps": 2, "temperature": 0.02, "objective": loss} | CASES[case] | changes
        optimizer = BasinHopping(base, seed=seed, model=model if case == "objective" else None, **options)
    for _ in range(25):
        optimizer.step(closure)
    getattr(optimizer, "restore_best", lambda: None)()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), getattr(optimizer, "rejections", None)


def one_rank(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    mine, ddp = slice(rank, None, 2), torch.nn.parallel.DistributedDataParallel
    found = {case: train(case, mine, seed=rank, wrap=ddp) for case in CASES}
    if rank == 0:
        found["alone"] = train("objective", mine, distributed=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found["separate"] = train("closure", mine, seed=rank)
    torch.save(found | {"warnings": [str(each.message) for each in caught]}, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=loopback) for rank in range(2)]
    try:
        assert [each.wait(timeout=180) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_with_their_own_data_and_seeds_train_as_one_process_on_all_of_it(ranks, case):
    (first, rejections), (second, also), (whole, expected) = ranks[0][case], ranks[1][case], train(case, slice(None))
    assert torch.equal(first, second) and rejections == also == expected
    torch.testing.assert_close(first, whole)
    assert case not in ("objective", "closure") or 0 < rejections < 11


def test_ranks_that_train_separate_models_hop_alone(ranks):
    torch.testing.assert_close(ranks[0]["alone"], train("objective", slice(0, None, 2)))
    for rank, found in enumerate(ranks):
        torch.testing.assert_close(found["separate"], train("closure", slice(rank, None, 2), seed=rank))
        assert len(found["warnings"]) == 1 and "distributed=False" in found["warnings"][0]


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])
