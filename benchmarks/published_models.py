"""Models of other libraries, unchanged and with random weights. Each gives a module, and arguments for one call."""

import os

import torch
from torch import nn

# Otherwise transformers may look for kernels on its hub.
os.environ["HF_HUB_OFFLINE"] = "1"

MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


def train(module, arguments):
    """The loss, and the gradient of each parameter."""
    loss, parameters = module(*arguments), [own for own in module.parameters() if own.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, parameters, materialize_grads=True)]


class Loss(nn.Module):
    """A language model's loss on its own input."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens, labels=tokens, use_cache=False).loss


@model
def mamba(T=256, B=2, H=256):
    from transformers import MambaConfig, MambaForCausalLM

    inner = MambaForCausalLM(MambaConfig(vocab_size=256, hidden_size=H, num_hidden_layers=2))
    return Loss(inner), (torch.randint(256, (B, T)),)


@model
def rwkv(T=256, B=2, H=256):
    from transformers import RwkvConfig, RwkvForCausalLM

    inner = RwkvForCausalLM(RwkvConfig(vocab_size=256, hidden_size=H, num_hidden_layers=2))
    # Some of its matrices start as zeros, which would hide the loop's gradients.
    for weight in inner.parameters():
        nn.init.normal_(weight, std=H**-0.5) if weight.dim() == 2 else None
    return Loss(inner), (torch.randint(256, (B, T)),)


@model
def xlstm(T=60, B=2, H=128):
    """Steps that fill no chunk run one by one."""
    from transformers import xLSTMConfig, xLSTMForCausalLM

    config = xLSTMConfig(vocab_size=256, hidden_size=H, num_hidden_layers=2, num_heads=2, mode="inference")
    return Loss(xLSTMForCausalLM(config)), (torch.randint(256, (B, T)),)


@model
def qwen3_next(T=256, B=2, H=64):
    """The token loop of its linear attention."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.Linear(H, 4 * (3 * H + 2))

        def forward(self, x):
            q, k, v, decay, beta = self.heads(x).unflatten(2, (4, -1)).split([H, H, H, 1, 1], 3)
            gates = -decay[..., 0].sigmoid(), beta[..., 0].sigmoid()
            return torch_recurrent_gated_delta_rule(q, k, v, *gates, use_qk_l2norm_in_kernel=True)[0].square().mean()

    return Attention(), (torch.randn(B, T, H),)


@model
def snntorch(T=100, B=32, H=128):
    """Two layers of leaky neurons on a sequence of spikes, whose voltages are passed along."""
    from snntorch import Leaky

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(64, H), nn.Linear(H, 10)
            self.hidden, self.last = Leaky(beta=0.9), Leaky(beta=0.9)

        def forward(self, x):
            first, second, counts = self.hidden.init_leaky(), self.last.init_leaky(), []
            for step in range(x.size(0)):
                spikes, first = self.hidden(self.inner(x[step]), first)
                spikes, second = self.last(self.outer(spikes), second)
                counts.append(spikes + second)
            return torch.stack(counts).square().mean()

    return Network(), ((torch.rand(T, B, 64) < 0.3).float(),)


@model
def snntorch_hidden(T=100, B=32, H=128):
    """The same in a `Sequential`, where the neurons keep their own voltages."""
    from snntorch import Leaky, surrogate

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            options = {"beta": 0.9, "init_hidden": True, "spike_grad": surrogate.fast_sigmoid()}
            self.layers = nn.Sequential(
                nn.Linear(64, H), Leaky(**options), nn.Linear(H, 10), Leaky(**options, output=True)
            )

        def forward(self, x):
            self.layers[1].reset_mem(), self.layers[3].reset_mem()
            loss = 0
            for frame in x:
                spikes, voltages = self.layers(frame)
                loss += (spikes + voltages).square().mean()
            return loss

    return Network(), ((torch.rand(T, B, 64) < 0.3).float(),)


@model
def crf(T=100, B=32, H=17):
    from torchcrf import CRF

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores, self.crf = nn.Linear(32, H), CRF(H, batch_first=True)

        def forward(self, x, tags, mask):
            return -self.crf(self.scores(x), tags, mask, reduction="token_mean")

    mask = torch.arange(T) < torch.randint(T // 2, T + 1, (B, 1))
    return Tagger(), (torch.randn(B, T, 32), torch.randint(H, (B, T)), mask)


@model
def ltc(T=100, B=16, H=32):
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.ltc = LTC(8, AutoNCP(H, 2), batch_first=True)

        def forward(self, x):
            return self.ltc(x)[0].square().mean()

    return Regressor(), (torch.randn(B, T, 8),)


@model
def kalman(T=200, B=64, H=4):
    from torch_kf import GaussianState, KalmanFilter

    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.move = nn.Parameter(0.9 * torch.eye(H) + 0.1 * torch.eye(H).roll(1, 1))

        def forward(self, seen):
            start = GaussianState(torch.zeros(seen.shape[1], H, 1), torch.eye(H).repeat(seen.shape[1], 1, 1))
            tracker = KalmanFilter(self.move, torch.eye(2, H), 0.1 * torch.eye(H), torch.eye(2))
            return tracker.filter(start, seen, return_all=True).mean.square().mean()

    return Tracker(), (torch.randn(T, B, 2, 1),)
