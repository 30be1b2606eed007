"""Four well-known architectures, written as people usually write them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, spectral_norm

from conformance.case import ROWS, Case, Sample, images


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
        *(
            nn.Conv2d(outputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        ),
    )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in pairs)
        self.merge = nn.ModuleList(_double_conv(wide, narrow) for wide, narrow in pairs)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x, skip = up(x), skips.pop()
            x = F.pad(x, [0, skip.size(3) - x.size(3), 0, skip.size(2) - x.size(2)])
            x = merge(torch.cat([skip, x], 1))
        return self.head(x)


class Dcgan(nn.Module):
    """The generator, then the discriminator, with both of torch's kinds of spectral norm."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            *(spectral_norm(nn.ConvTranspose2d(16, 32, 4)), nn.BatchNorm2d(32), nn.ReLU(True)),
            *(
                spectral_norm(nn.ConvTranspose2d(32, 16, 4, 2, 1)),
                nn.BatchNorm2d(16),
                nn.ReLU(True),
            ),
            *(nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh()),
        )
        norm = parametrizations.spectral_norm
        self.discriminator = nn.Sequential(
            *(norm(nn.Conv2d(3, 16, 4, 2, 1)), nn.LeakyReLU(0.2, True)),
            *(norm(nn.Conv2d(16, 32, 4, 2, 1)), nn.BatchNorm2d(32), nn.LeakyReLU(0.2, True)),
            *(norm(nn.Conv2d(32, 1, 4)), nn.Sigmoid()),
        )

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        fake = self.generator(noise)
        return fake, self.discriminator(fake).view(-1)


class ConformerBlock(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first, self.last = (
            nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU()),
                *(nn.Dropout(0.1), nn.Linear(4 * width, width)),
            )
            for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4, dropout=0.1)
        self.convolution = nn.Sequential(
            *(nn.Conv1d(width, 2 * width, 1), nn.GLU(1)),
            nn.Conv1d(width, width, 7, padding=3, groups=width),
            *(nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)),
        )

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        is_padding = torch.arange(x.size(1), device=x.device) >= lengths[:, None]
        x = x.transpose(0, 1)  # time first
        x = x + 0.5 * self.first(x)
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, normed, key_padding_mask=is_padding)[0]
        x = x + self.convolution(self.norms[1](x).permute(1, 2, 0)).permute(2, 0, 1)
        return self.norms[2](x + 0.5 * self.last(x)).transpose(0, 1)


class _PointEncoder(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.points = nn.Sequential(
            *(nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), nn.ReLU()),
            *(nn.Conv1d(16, 64, 1), nn.BatchNorm1d(64)),
        )
        self.head = nn.Sequential(
            nn.Linear(64, 32),
            nn.Dropout(0.3),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Linear(32, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.max(self.points(x), 2, keepdim=True)[0].view(-1, 64))


class PointNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.align, self.classify = _PointEncoder(9), _PointEncoder(10)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        identity = torch.eye(3, dtype=x.dtype).view(1, 9).repeat(len(x), 1)
        rotation = (self.align(x) + identity).view(-1, 3, 3)
        aligned = torch.bmm(x.transpose(2, 1), rotation).transpose(2, 1)
        return F.log_softmax(self.classify(aligned), 1), rotation


def cases() -> list[Case]:
    lengths = torch.arange(ROWS) * 3 + 5
    builders = {
        "U-Net": lambda: Sample(UNet(), images(3, 21, 18), "three levels"),
        "DCGAN": lambda: Sample(Dcgan(), images(16, 1, 1), "with spectral norm"),
        "Conformer": lambda: Sample(ConformerBlock(), (*images(12, 16), lengths), "one block"),
        "PointNet": lambda: Sample(PointNet(), images(3, 20), "with its input transform"),
    }
    return [Case("named", family, build) for family, build in builders.items()]
