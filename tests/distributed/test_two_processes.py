import json

import torch

from tests.distributed import two_processes


def test_two_processes_give_the_values_and_gradients_of_one(tmp_path):
    # The checks are one test because starting the processes takes longer than all of them.
    torch.multiprocessing.spawn(two_processes.run, (tmp_path,), nprocs=2)
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == list(two_processes.CHECKS)
        faults = [f"{name}, rank {rank}:\n{trace}" for name, trace in outcomes.items() if trace]
        assert not faults, "\n".join(faults)
