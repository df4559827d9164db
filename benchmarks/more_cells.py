"""Cells for `scan`'s benchmark beside the shared ones, in the same form."""

import torch
import torch.nn.functional as F
from torch import nn


class PlainLSTM(nn.LSTMCell):
    def forward(self, x, state):
        state = super().forward(x, state)
        return state[0], state


class Mogrifier(nn.Module):
    """Melis et al. 2020: x and h gate each other before an LSTM's step."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.to_x, self.to_h = nn.Linear(hidden, inputs), nn.Linear(inputs, hidden)
        self.cell = nn.LSTMCell(inputs, hidden)

    def forward(self, x, state):
        h, c = state
        x = 2 * self.to_x(h).sigmoid() * x
        h, c = self.cell(x, (2 * self.to_h(x).sigmoid() * h, c))
        return h, (h, c)


class Oscillator(nn.Module):
    """coRNN, by Rusch and Mishra 2021."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.force = nn.Linear(inputs + 2 * hidden, hidden)

    def forward(self, x, state):
        place, speed = state
        force = self.force(torch.cat([x, place, speed], 1)).tanh()
        speed = speed + 0.05 * (force - 2.7 * place - 4.7 * speed)
        place = place + 0.05 * speed
        return place, (place, speed)


class OrderedNeurons(nn.Module):
    """ON-LSTM, by Shen et al. 2019, with a master gate for every 8 units."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.sizes = [hidden // 8] * 2 + [4 * hidden]
        self.from_x = nn.Linear(inputs, sum(self.sizes))
        self.from_h = nn.Linear(hidden, sum(self.sizes))

    def forward(self, x, state):
        h, c = state
        keep, write, gates = (self.from_x(x) + self.from_h(h)).split(self.sizes, 1)
        keep, write = (each.softmax(1).cumsum(1)[..., None] for each in (keep, write))
        i, f, g, o = gates.view(len(x), 4, -1, 8).unbind(1)
        both = keep * (1 - write)
        c = (f.sigmoid() * both + keep - both) * c.view_as(f)
        c = (c + (i.sigmoid() * both + 1 - write - both) * g.tanh()).flatten(1)
        h = o.sigmoid().flatten(1) * c.tanh()
        return h, (h, c)


class GatedDecay(nn.Module):
    """A gated linear recurrence in Griffin's style, with an RMS norm and a head."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.gates, self.head = nn.Linear(inputs, 3 * hidden), nn.Linear(hidden, hidden)
        self.rate, self.norm = nn.Parameter(torch.randn(hidden)), nn.RMSNorm(hidden)

    def forward(self, x, state):
        r, i, value = self.gates(x).chunk(3, 1)
        decay = torch.exp(-8 * F.softplus(self.rate) * r.sigmoid())
        h = decay * state[0] + torch.sqrt(1.001 - decay**2) * i.sigmoid() * value
        return F.gelu(self.head(self.norm(h))), (h,)


def _maker(kind, states):
    def make(steps, batch, inputs, hidden):
        cell, x = kind(inputs, hidden), torch.randn(steps, batch, inputs, requires_grad=True)
        state = tuple(torch.rand(batch, hidden, requires_grad=True) for _ in range(states))
        return cell, x, state, [x, *state, *cell.parameters()]

    return make


CELLS = {
    "plain_lstm": _maker(PlainLSTM, 2),
    "mogrifier": _maker(Mogrifier, 2),
    "oscillator": _maker(Oscillator, 2),
    "ordered_neurons": _maker(OrderedNeurons, 2),
    "gated_decay": _maker(GatedDecay, 1),
}
