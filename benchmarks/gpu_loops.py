"""The loops of `loop_workloads.py` on a card: beside their plain forms, and beside hand-written kernels."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional as F

import opforge.torch
from benchmarks.harness import Contender, Row, Target
from benchmarks.loop_workloads import WORKLOADS, Workload

WITHIN = 1 / 1.5
_TOLERANCE = 1e-2


def rows(sizes: Mapping[str, Mapping[str, int]], long: Mapping[str, int]) -> Iterator[Callable[..., Row]]:
    """Each makes a row on a `device`. `long` are the sizes beside hand-written kernels, where those are installed."""
    for package, make in (("mamba_ssm", _beside_mamba), ("fla", _beside_fla)):
        if importlib.util.find_spec(package):
            yield functools.partial(make, long)
    for name, own in sizes.items():
        yield functools.partial(_beside_plain, name, own)


def _made(name: str, sizes: Mapping[str, int], device: torch.device) -> Workload:
    with device:
        return WORKLOADS[name](**sizes)


def _beside_plain(name: str, sizes: Mapping[str, int], device: torch.device) -> Row:
    workload = _made(name, sizes, device)
    run = workload.train if workload.leaves else workload.infer
    plain, fused = functools.partial(run, workload.plain), opforge.torch.fuse(_made(name, sizes, device).plain)
    if isinstance(fused, torch.nn.Module):
        fused.load_state_dict(workload.plain.state_dict(keep_vars=True), assign=True)
    # The forms of a loop that draws have no numbers in common.
    peers = {"loop": Contender(plain), "fuse": Contender(lambda: run(fused))}
    if workload.is_random:
        peers = {key: Contender(own.run, lambda result: []) for key, own in peers.items()}
    ours = Contender(lambda: run(workload.scanned), peers["loop"].arrays)
    graphs = {"CUDA graph": Contender(replay)} if device.type == "cuda" and (replay := _captured(plain)) else {}
    targets = [Target("loop", 20), *[Target(key, 3) for key in graphs]]
    return Row(f"{name}, through scan", ours, peers, targets, graphs, tolerance=_TOLERANCE, most_rounds=1)


def _captured(run: Callable[[], Any]) -> Callable[[], None] | None:
    """None for a loop that waits for the card, as a solve does."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            run()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def _beside_mamba(sizes: Mapping[str, int], device: torch.device) -> Row:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    workload = _made("selective_scan", sizes, device)
    u, dt, log_rate, b, c = workload.arguments

    def trained(forward: Callable[[], torch.Tensor]) -> Contender:
        return Contender(lambda: list(torch.autograd.grad(forward().square().sum(), workload.leaves)))

    ours = trained(lambda: workload.scanned(*workload.arguments)[0])
    peers = {"mamba_ssm": trained(lambda: selective_scan_fn(u, dt, -log_rate.exp(), b.mT, c.mT))}
    return Row("selective scan, training", ours, peers, [Target("mamba_ssm", WITHIN)], tolerance=_TOLERANCE)


def _beside_fla(sizes: Mapping[str, int], device: torch.device) -> Row:
    """Its recurrent kernel has no backward pass."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    workload = _made("delta_rule", sizes, device)
    q, k, v, log_decay, beta = (x.detach().transpose(1, 2).contiguous() for x in workload.arguments)

    def theirs() -> list[torch.Tensor]:
        unit = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        y, memory = fused_recurrent_gated_delta_rule(
            *unit, v, g=log_decay, beta=beta, scale=1.0, output_final_state=True
        )
        return [y.transpose(1, 2), memory]

    ours = Contender(lambda: workload.infer(workload.scanned))
    return Row("delta rule, inference", ours, {"fla": Contender(theirs)}, [Target("fla", WITHIN)], tolerance=_TOLERANCE)
