"""Two gloo processes on loopback get the gradients of one. Each process runs this file."""

import datetime
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import onnxrnn

STEPS = 2  # DistributedDataParallel rebuilds its buckets after the first


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True, proj_size=3)
        self.gru = torch.nn.GRU(6, 4, batch_first=True)
        self.rnn = torch.nn.RNN(4, 2, batch_first=True)
        self.double()

    def forward(self, x):
        return self.rnn(self.gru(self.lstm(x)[0])[0])[0]


def train(model, rows):
    """Each step's gradients, on these rows of a batch of six."""
    x = torch.linspace(0, 99, 120, dtype=torch.float64).sin().view(6, 4, 5)[rows]
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    history = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        history.append([parameter.grad.clone() for parameter in model.parameters()])
        optimiser.step()
    return history


def work(rank, folder):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(onnxrnn.accelerate(Model()))
    torch.save(train(model, slice(rank, None, 2)), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_two_processes_get_the_gradients_of_one(tmp_path):
    from support.processes import run_python

    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))

    def start(rank):
        return run_python(__file__, rank, tmp_path, GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, range(2)))
    expected = train(Model(), slice(None))
    for rank in range(2):
        actual = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-14)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
