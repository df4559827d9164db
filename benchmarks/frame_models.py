"""One-frame models with random weights, of kinds that the shared ones lack."""

import torch
import torch.nn.functional as F
from torch import nn


class BandDenoiser(nn.Module):
    """Three small GRUs with skip connections, which give a gain for each band."""

    SHAPES = ((1, 42), (1, 1, 24), (1, 1, 48), (1, 1, 96))

    def __init__(self):
        super().__init__()
        self.first, self.gains, self.voice = nn.Linear(42, 24), nn.Linear(96, 22), nn.Linear(24, 1)
        self.grus = nn.ModuleList([nn.GRU(24, 24), nn.GRU(90, 48), nn.GRU(114, 96)])

    def forward(self, x, a, b, c):
        x = x[None]
        dense = self.first(x).tanh()
        a = self.grus[0](dense, a)[1]
        b = self.grus[1](torch.cat([dense, a, x], -1), b)[1]
        c = self.grus[2](torch.cat([a, b, x], -1), c)[1]
        return self.gains(c).sigmoid(), self.voice(a).sigmoid(), a, b, c


class Policy(nn.Module):
    """A legged robot's: scaled observations, an LSTM, and a small network on top."""

    SHAPES = ((1, 47), (1,), (1, 1, 64), (1, 1, 64))

    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Buffer(torch.randn(47)), nn.Buffer(torch.rand(47) + 1)
        self.memory = nn.LSTM(49, 64)
        self.actor = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))

    def forward(self, x, phase, h, c):
        clock = torch.stack([phase.sin(), phase.cos()], -1)
        x = torch.cat([((x - self.mean) / self.spread).clamp(-5, 5), clock], -1)
        y, (h, c) = self.memory(x[None], (h, c))
        return self.actor(y[0]), h, c


class GatedConvolutions(nn.Module):
    """A convolutional encoder and decoder over frequency, around a GRU with a layer norm."""

    SHAPES = ((1, 2, 1, 161), (1, 2, 1, 161), (1, 1, 152))

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(
            [
                nn.Conv2d(2, 32, (2, 3), (1, 2)),
                nn.Conv2d(16, 32, (1, 3), (1, 2)),
                nn.Conv2d(16, 16, (1, 3), (1, 2)),
            ]
        )
        self.norm, self.gru = nn.LayerNorm(152), nn.GRU(152, 152)
        self.up = nn.ModuleList(
            [
                nn.ConvTranspose2d(16, 16, (1, 3), (1, 2)),
                nn.ConvTranspose2d(32, 16, (1, 3), (1, 2), 0, (0, 1)),
                nn.ConvTranspose2d(32, 2, (1, 3), (1, 2)),
            ]
        )

    def forward(self, x, last, h):
        y, skips = torch.cat([last, x], 2), []
        for layer in self.down:
            skips.append(y := F.glu(layer(y), 1))
        h = self.gru(self.norm(y.reshape(1, 1, -1)), h)[1]
        y = h.view(y.shape)
        for layer in self.up:
            y = F.elu(layer(torch.cat([y, skips.pop()], 1)))
        return x * y.tanh(), x + 0, h


MODELS = {"band_denoiser": BandDenoiser, "policy": Policy, "gated_convolutions": GatedConvolutions}
