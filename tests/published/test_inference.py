"""Caches, generation, decoding, missing measures and export."""

import copy
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_kf import GaussianState, KalmanFilter
from torchcrf import CRF

from benchmarks.published_models import MODELS
from opforge.torch import explain, fuse

CACHES = {"mamba": "cache", "rwkv": "state"}
FREE = {"tokens": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}}


def language_models(name):
    plain = MODELS[name](H=16)[0].inner.eval()
    # With its own small weights, Mamba would repeat the last token whatever its loop gave.
    for weight in plain.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=0.5)
    return plain, fuse(copy.deepcopy(plain))


def assert_logits(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.detach().abs().max()))


@pytest.mark.parametrize("name", CACHES)
@torch.no_grad()
def test_a_cache_carries_the_state_from_call_to_call(name):
    def in_pieces(model, tokens):
        cache, logits = None, []
        for piece in tokens.split([20, 1, 1, 12, 1], 1):
            result = model(piece, use_cache=True, **{CACHES[name]: cache})
            cache = result[CACHES[name]]
            logits.append(result.logits)
        return torch.cat(logits, 1)

    plain, fused = language_models(name)
    for _ in range(2):
        tokens = torch.randint(256, (1, 35))
        assert_logits(in_pieces(fused, tokens), in_pieces(plain, tokens))
    assert ": fused" in explain(fused, tokens, use_cache=True)


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_gives_the_same_tokens(name, use_cache):
    plain, fused = language_models(name)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "use_cache": use_cache}
    for steps in (20, 20, 31):
        prompt = torch.randint(1, 256, (1, steps))
        expected = plain.generate(prompt, **options)
        assert len(expected[0, steps:].unique()) > 2
        assert torch.equal(fused.generate(prompt, **options), expected)
    assert ": fused" in explain(fused.generate, prompt, **options)


# The loop that follows the best path back reads Python numbers, so it runs as written.
@pytest.mark.filterwarnings("ignore:fuse.* is not fused.* best_tags changes")
def test_decode_gives_the_same_paths():
    crf = CRF(5, batch_first=True).double()
    decode = fuse(crf.decode)
    for rows, steps in ((3, 20), (3, 20), (4, 33)):
        emissions = 0.1 * torch.randn(rows, steps, 5, dtype=torch.float64)
        mask = torch.arange(steps) < torch.randint(1, steps + 1, (rows, 1))
        assert decode(emissions, mask) == crf.decode(emissions, mask)
    assert ": fused" in explain(crf.decode, emissions, mask)


def warnings_of_missing_measures():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    tracker = KalmanFilter(0.9 * torch.eye(4) + 0.1, torch.eye(2, 4), 0.1 * torch.eye(4), torch.eye(2))
    fused = fuse(tracker.filter)

    def run(function, seen):
        state = function(GaussianState(torch.zeros(3, 4, 1), torch.eye(4).repeat(3, 1, 1)), seen, return_all=True)
        return state.mean, state.covariance

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for gaps in ([], [7], [0, 5, 6, 19], [7], []):
            seen = torch.randn(20, 3, 2, 1)
            seen[gaps, 1] = torch.nan
            assert_close(run(fused, seen), run(tracker.filter, seen), rtol=1e-9, atol=1e-9)
    return [f"{own.category.__name__}: {own.message}" for own in caught]


def test_missing_measures_are_right_and_warn_once():
    # What `fuse` learns about a loop lasts as long as the process, and other tests run this loop without gaps.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        messages = process.submit(warnings_of_missing_measures).result()
    assert len(messages) == 1, messages
    assert re.match(r"UserWarning: .*kalman_filter\.py:\d+ is not fused.*depends on the data", messages[0]), messages


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens, use_cache=False).logits


def test_mamba_exports_with_a_free_length():
    plain, fused = (Logits(model).eval() for model in language_models("mamba"))
    program = torch.export.export(fused, (torch.randint(256, (2, 400)),), dynamic_shapes=FREE)
    assert len(program.graph.nodes) < 400
    for shape in ((2, 400), (3, 7), (2, 45)):
        tokens = torch.randint(256, shape)
        assert_logits(program.module()(tokens), plain(tokens))


def test_mamba_runs_in_onnx_runtime_with_a_free_length():
    plain, fused = (Logits(model).eval() for model in language_models("mamba"))
    program = torch.onnx.export(fused, (torch.randint(256, (2, 20)),), dynamic_shapes=FREE, dynamo=True, verbose=False)
    assert [node.op_type for node in program.model.graph].count("Scan") == 2
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for shape in ((2, 20), (3, 7), (1, 45), (2, 1)):
        tokens = torch.randint(256, shape)
        assert_logits(torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0]), plain(tokens))
