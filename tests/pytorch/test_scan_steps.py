"""Steps that people write, fused, against their plain loops. Then draws, and the errors that data causes."""

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as f
from torch.testing import assert_close

from benchmarks.loop_workloads import WORKLOADS
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.sweeps import forward_sweep
from opforge.torch import Recurrent, scan
from opforge.torch.steps import fusing, looping
from tests.pytorch.scanning import assert_alike, assert_like_loop, normal, plain_scan, scan_by_rows

T, B = 5, 3
STEPS = {}


def example(make):
    """`make(new)` gives a step, its carry and xs. `new(*shape)` makes a tensor that gets a gradient."""
    STEPS[make.__name__] = make
    return make


@example
def mlstm(new):
    def step(state, x):
        (c, n, m), (q, k, v, enter, forget) = state, x
        level = torch.maximum(f.logsigmoid(forget) + m, enter)
        enter, forget = (enter - level).exp()[..., None], (f.logsigmoid(forget) + m - level).exp()[..., None]
        c, n = forget[..., None] * c + enter[..., None] * (k[..., None] @ v[..., None, :]), forget * n + enter * k
        bound = torch.maximum((n * q).sum(-1).abs(), (-level).exp())
        return (c, n, level), (q[..., None, :] @ c).squeeze(-2) / bound[..., None]

    xs = [new(T, B, 2, 4) for _ in range(3)] + [new(T, B, 2) for _ in range(2)]
    return step, (new(B, 2, 4, 4), new(B, 2, 4), new(B, 2)), xs


@example
def slstm_with_heads(new):
    heads = new(2, 3, 12)

    def step(state, x):
        h, c, n = state
        z, enter, forget, out = (x + torch.einsum("bhi,hij->bhj", h, heads)).unflatten(-1, (4, 3)).unbind(-2)
        c, n = forget.sigmoid() * c + enter.exp() * z.tanh(), forget.sigmoid() * n.abs() + enter.exp()
        return (out.sigmoid() * c / n, c, n), h.flatten(1)

    return step, tuple([new(B, 2, 3) for _ in range(3)]), new(T, B, 2, 12)


@example
def rwkv(new):
    def step(state, x):
        r, w, k, v, a = x
        state = (
            state * w.sigmoid()[:, :, None] - state @ a[..., None] @ (a / 4)[:, :, None] + v[..., None] @ k[:, :, None]
        )
        return state, f.group_norm((state @ r[..., None]).view(B, 8), 2)

    return step, new(B, 2, 4, 4), [new(T, B, 2, 4) for _ in range(5)]


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(excess, width):
        return (excess > 0).to(excess)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.width = inputs[1]

    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.width / (1 + (1.5 * ctx.width * ctx.saved_tensors[0]).square()), None


@example
def neurons_with_binary_weights(new):
    w = new(4, 4)

    def step(state, x):
        voltage, rest = state
        spikes = Fire.apply(voltage - 0.1, 2.0) * (rest == 0)
        rest = torch.where(spikes > 0, 2, (rest - 1).clamp(min=0))
        return (0.9 * voltage * (1 - spikes.detach()) + x + spikes @ Fire.apply(w, 1.0), rest), spikes

    return step, (new(B, 4), torch.zeros(B, 4, dtype=torch.int64)), new(T, B, 4)


@example
def viterbi(new):
    moves, emissions = new(4, 4), new(6, 4)

    def step(score, seen):
        best, source = (score[:, :, None] + moves.log_softmax(1)).max(1)
        return best + emissions[seen], source

    return step, new(B, 4), torch.randint(6, (T, B))


@example
def greedy_decoding(new):
    table, w, out = new(6, 4), new(4, 4), new(6, 4)

    def step(state, t):
        h, token, done = state
        h = (f.embedding(token, table, padding_idx=1) + h @ w + t).tanh()
        scores = f.linear(h, out).log_softmax(-1)
        token = scores.argmax(-1).masked_fill(done, 1)
        return (h, token, done | (token == 0)), (token, scores[torch.arange(len(h)), token])

    return step, (new(B, 4), torch.arange(B), torch.zeros(B, dtype=torch.bool)), torch.arange(T)


@example
def location_aware_attention(new):
    memory, filters, score = new(B, 7, 4), new(4, 2, 3), new(4)

    def step(state, query):
        place = f.conv1d(torch.stack(state, 1), filters, padding=1).mT
        weights = ((memory + place + query[:, None]).tanh() @ score).softmax(1)
        return (weights, state[1] + weights), torch.einsum("bs,bse->be", weights, memory)

    return step, (new(B, 7), new(B, 7)), new(T, B, 4)


@example
def running_loss(new):
    w = new(4, 4)

    def step(state, x):
        h = (state[0] @ w + x[0]).tanh()
        return (h, state[1] + f.cross_entropy(h, x[1]) + f.mse_loss(h, x[0], reduction="sum")), None

    return step, (new(B, 4), 0.0), (new(T, B, 4), torch.randint(4, (T, B)))


@example
def least_squares_without_a_batch(new):
    def step(state, x):
        w, p = state
        gain = p @ x / (1 + x.dot(p @ x))
        p = torch.addr(p, gain, x @ p, alpha=-1) + torch.diag(w.square()) + torch.outer(w, w)
        return (torch.addmv(w, p, x, alpha=0.1), p), (p.trace(), torch.diag(p), torch.linalg.solve(p, x))

    return step, (new(3), torch.eye(3).to(new().dtype)), new(T, 3)


@example
def rigid_body(new):
    def step(spin, torque):
        spin = spin + 0.1 * (torque - torch.linalg.cross(spin, spin * inertia)) / inertia.exp()
        return spin, torch.atan2(spin[:, 0], spin[:, 1]) + spin[:, 2].tanh().asin()

    inertia = new(3)
    return step, new(B, 3), new(T, B, 3)


@example
def ring_buffer(new):
    def step(state, x):
        line, t = state
        line = line.index_copy(1, (t % 3)[None], x[:, None])
        return (line, t + 1), line.index_select(1, ((t + 2) % 3)[None])[:, 0] * (t & 1)

    return step, (new(B, 3), torch.tensor(0)), new(T, B)


@example
def indexing_by_the_step(new):
    drive, gains = new(B, T, 4), new(T, 2, 4)

    def step(state, t):
        past = state[1].clone()
        h = (state[0] + drive[:, t]).tanh() * gains[..., t % 2, :][-t] + past.select(-1, t - 1)[:, None]
        past[:, t] += h[:, 0]
        return (h, past), gains[t, None, 1, t % 4]

    return step, (new(B, 4), new(B, T)), torch.arange(T)


@example
def gaussian_likelihood(new):
    def step(spread, x):
        spread = 0.5 * spread + x[:, :, None] * x[:, None] + torch.eye(2)
        return spread, distributions.MultivariateNormal(x.sin(), spread).log_prob(x)

    return step, torch.eye(2).to(new().dtype).expand(B, 2, 2), new(T, B, 2)


@pytest.fixture
def all_fused(monkeypatch):
    """A first step may otherwise run as written, without a warning."""
    monkeypatch.setattr(looping, "run_as_written", lambda *arguments: pytest.fail("a step ran as written"))


def problem(name, dtype):
    leaves = []

    def new(*shape):
        leaves.append(torch.randn(shape, dtype=dtype).mul(0.7).requires_grad_())
        return leaves[-1]

    return STEPS[name](new), leaves


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", STEPS)
def test_steps_are_fused(name, dtype, all_fused):
    arguments, leaves = problem(name, dtype)
    assert_like_loop(lambda scan: scan(*arguments), *leaves)


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_step_of_a_workload_runs_as_written(name, all_fused, monkeypatch):
    """The benchmarks' own tests check the kernels."""
    monkeypatch.setattr(fusing, "run_loop", lambda *arguments, **keywords: 1 / 0)
    workload = WORKLOADS[name](T=3, B=3)
    for job in (workload.infer, workload.train):
        with pytest.raises(ZeroDivisionError):
            job(workload.scanned)


def test_an_autograd_function_at_inference(all_fused):
    arguments, _ = problem("neurons_with_binary_weights", torch.float32)
    with torch.inference_mode():
        assert_close(scan(*arguments), plain_scan(*arguments))


def test_modules_that_a_step_calls(all_fused):
    attention, gru = nn.MultiheadAttention(4, 2, batch_first=True).double(), nn.GRU(4, 4).double()
    memory, x = torch.randn(B, 6, 4).double().requires_grad_(), torch.randn(T, B, 4).double()

    def step(h, x):
        context, weights = attention(h[:, None], memory, memory)
        return gru((x + context[:, 0])[None], h[None])[1][0], weights

    assert_like_loop(lambda scan: scan(step, x[0], x), memory, *attention.parameters(), *gru.parameters())


class Memory(nn.Module):
    """It keeps a matrix and a count for each row, and its output is not a state."""

    def __init__(self):
        super().__init__()
        self.keys = nn.Linear(3, 4).double()

    def forward(self, x, state):
        matrix = state[0] * 0.8 + self.keys(x)[:, :, None] * x[:, None]
        return matrix.sum(2) / (state[1][:, None] + 1), (matrix, state[1] + 1)


class Narrowing(nn.GRUCell):
    def forward(self, x, h):
        h = super().forward(x, h)
        return h[:, :2].sin(), h


@pytest.mark.parametrize("as_written", [False, True])
@pytest.mark.parametrize("kinds", ["matrix", "flat"])
@pytest.mark.filterwarnings("ignore:.* is not fused.*forward hook")
def test_a_cell_may_return_its_output_and_its_state(kinds, as_written):
    x, lengths, resets = torch.randn(T, B, 3).double().requires_grad_(), [5, 0, 3], torch.rand(T, B) < 0.3
    if kinds == "matrix":
        cells, hx = [Memory(), Memory()], (torch.randn(2, B, 4, 3).double(), torch.randint(3, (2, B)))
    else:
        cells, hx = [Narrowing(3, 5).double() for _ in range(2)], torch.randn(2, B, 5).double()
    log, parts = [], []
    for d, cell in enumerate(cells):
        start = hx[d] if kinds == "flat" else tuple([part[d] for part in hx])
        step_for = lambda rows, cell=cell: lambda state, x: cell(x, state)[::-1]  # noqa: E731
        parts.append(scan_by_rows(step_for, start, x, reverse=d == 1, lengths=lengths, resets=resets))
        if as_written:
            cell.register_forward_hook(lambda *_: log.append(None))
    finals, ys = zip(*parts, strict=True)
    final = torch.stack(finals) if kinds == "flat" else tuple(map(torch.stack, zip(*finals, strict=True)))
    layer = Recurrent(*cells)
    assert_alike(layer(x, hx, lengths, resets), (torch.cat(ys, 2), final), [x, *layer.parameters()])


WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3])
# Each takes halves of [rows, 4].
DRAWS = [
    lambda x: f.dropout(x, 0.3),
    lambda x: torch.native_dropout(x, 0.6, True)[0],
    lambda x: torch.rand_like(x) + torch.rand(x.shape),
    lambda x: x.clone().uniform_(-2, 5),
    lambda x: torch.randn_like(x) + torch.randn(x.shape),
    lambda x: torch.normal(x, x * 3) + torch.empty_like(x).normal_(1, 2),
    lambda x: distributions.Normal(x, 2.0).rsample(),
    lambda x: torch.bernoulli(x / 2),
    lambda x: torch.empty_like(x).bernoulli_(x / 4) + torch.bernoulli(x, 0.9),
    lambda x: torch.empty_like(x).exponential_(2),
    lambda x: torch.empty_like(x).cauchy_(1, 2),
    lambda x: torch.empty_like(x).log_normal_(0.5, 0.5),
    lambda x: torch.randint(-2, 3, x.shape) + torch.randint_like(x, 2),
    lambda x: torch.multinomial(x * WEIGHTS, 4, replacement=True),
    lambda x: distributions.Categorical(x * WEIGHTS).sample()[:, None] + x,
    lambda x: distributions.OneHotCategoricalStraightThrough(x * WEIGHTS).rsample() * torch.arange(4),
    lambda x: f.gumbel_softmax(x + WEIGHTS, 0.5, hard=True) * torch.arange(4),
]


def drawn(scan, steps=40, rows=500):
    x = torch.full((steps, rows, 4), 0.5)
    return scan(lambda _, x: (None, [draw(x).float() for draw in DRAWS]), None, x)[1]


def test_draws_have_the_plain_loops_distribution_and_are_independent(all_fused):
    found, expected, again = drawn(scan), drawn(plain_scan), drawn(scan)
    for position, (have, want) in enumerate(zip(found, expected, strict=True)):
        marks = want.flatten().sort().values[::2000] + 1e-4
        shares = [(y[..., None] <= marks).float().mean((0, 1)) for y in (have, want)]
        # Five standard deviations of a difference between two shares of 20,000.
        assert (shares[0] - shares[1]).abs().max() < 0.025, position
        own, other = have[..., 2].tanh(), found[position - 1][..., 2].tanh()
        for a, b in (
            (own[1:], own[:-1]),
            (own[:, 1:], own[:, :-1]),
            (own, other),
            (own, again[position][..., 2].tanh()),
        ):
            assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.04, position


def test_draws_follow_the_seed_and_the_backward_pass_sees_the_same_ones():
    x, threads = torch.ones(6, 50, 4, requires_grad=True), torch.get_num_threads()

    def run(count, **marks):
        torch.manual_seed(3)
        torch.set_num_threads(count)
        try:
            return scan(lambda h, x: (h, f.dropout(x, 0.5) * f.dropout(torch.ones(4), 0.2)), None, x, **marks)[1]
        finally:
            torch.set_num_threads(threads)

    ys = run(1)
    assert torch.equal(ys, run(2)) and torch.equal(ys, torch.autograd.grad(ys.sum(), x)[0])
    assert len(ys.amax(1).unique(dim=0)) > 1
    assert torch.equal(run(1, lengths=[4] * 50)[:4], ys[:4])


def test_a_generator_of_ones_own_runs_as_written():
    generator = torch.Generator()

    def run(scan):
        generator.manual_seed(0)
        return scan(lambda h, x: (h + torch.rand(2, generator=generator), h), torch.zeros(2), torch.ones(3))

    with pytest.warns(UserWarning, match="random numbers"):
        assert_like_loop(run)


TABLE = torch.randn(3, 2)
# Each fails where `k`, which is otherwise 1, is the number beside it.
FAILURES = {
    "embedding": (lambda x, k: f.embedding(k, TABLE), -1),
    "index": (lambda x, k: TABLE[k], 3),
    "two indices": (lambda x, k: TABLE[k * 0, k][:, None], 2),
    "gather": (lambda x, k: x.gather(1, k[:, None]), 2),
    "scatter": (lambda x, k: x.scatter(1, k[:, None], 1.0), -1),
    "one_hot": (lambda x, k: f.one_hot(k, 2), 2),
    "division": (lambda x, k: (5 // k)[:, None], 0),
    "solve": (lambda x, k: torch.linalg.solve(k[:, None, None] * torch.eye(2), x[..., None])[..., 0], 0),
    "cholesky": (lambda x, k: torch.linalg.cholesky(k[:, None, None] * torch.eye(2)).sum(1), -1),
    "categorical": (lambda x, k: distributions.Categorical(logits=x + k[:, None].log()).sample()[:, None], -1),
}


@pytest.mark.parametrize("name", FAILURES)
def test_bad_data_gives_the_plain_loops_error(name):
    (function, bad), k = FAILURES[name], torch.ones(4, 3, dtype=torch.int64)

    def run(scan, **marks):
        return scan(lambda h, k: (h + function(h, k), None), torch.ones(3, 2), k, **marks)[0]

    run(scan)
    k[2, 1] = bad
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        run(plain_scan)
    with pytest.raises(expected.type) as found:
        run(scan)
    assert type(found.value) is expected.type and str(found.value)[:30] == str(expected.value)[:30]
    assert run(scan, lengths=[4, 2, 0]).isfinite().all()


@pytest.mark.parametrize("width", [3, 200])
def test_a_product_is_rounded_before_it_is_added(width):
    """The wide step takes the staged schedule. With multiply-adds, both results would hold NaN."""
    w, xs = normal(width, width) / width, normal(4, 5, 2 * width).detach()
    xs[..., width:] = xs[..., :width]

    def step(h, x):
        a, b = x.chunk(2, 1)
        return torch.tanh(h @ w) + torch.sqrt(a * a - b * b) + torch.sqrt(-b * b + a * a), None

    assert_close(scan(step, xs[0, :, :width], xs), plain_scan(step, xs[0, :, :width], xs))


def test_a_chaotic_step_of_plain_arithmetic_follows_the_loop_bit_for_bit():
    def step(point, _):
        x, y = point
        return (1 - 1.4 * x * x + y, 0.3 * x), x

    start = torch.linspace(0, 0.3, 40), torch.zeros(40)
    assert_close(scan(step, start, torch.zeros(500)), plain_scan(step, start, torch.zeros(500)), rtol=0, atol=0)


def test_the_gradient_of_a_mean_over_rows_beside_states_that_are_unused():
    def step(carry, x):
        centred = x - x.mean(0)
        return (carry[0] + centred.mean((1, 2)), carry[1]), centred

    xs = normal(2, 8, 4, 33)
    carry, seed = (xs.new_zeros(8), xs.new_zeros(8, 4, 33)), torch.randn_like(xs)
    assert_close(*[torch.autograd.grad(own(step, carry, xs)[1], xs, seed) for own in (scan, plain_scan)])


def test_rows_stay_independent_when_a_sliced_width_changes_between_calls(monkeypatch):
    def step(past, now):
        y = now[0] - (now[1] * past).sum(1)
        return torch.cat([y[:, None], past[:, :-1]], 1), y

    bodies, run_loop = [], fusing.run_loop
    monkeypatch.setattr(fusing, "run_loop", lambda body, *a, **k: bodies.append(body) or run_loop(body, *a, **k))
    for order in (2, 5, 12):
        past, xs = normal(B, order), (normal(T, B), normal(T, B, order) / order)
        found, expected = scan(step, past, xs), plain_scan(step, past, xs)
        assert_close(found, expected)
        assert_close(*[torch.autograd.grad(own[1].sin().sum(), (past, *xs)) for own in (found, expected)])
        assert independence(forward_sweep(bodies[-1], False, None)).rows is not None
