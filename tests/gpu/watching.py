"""What a card would get wrong in silence, as errors in Triton's interpreter."""

import numpy as np
import torch


def watch_memory(monkeypatch):
    """Every address lies in one of the launch's tensors, and new memory holds NaN.

    In a sweep's kernel, a barrier must also separate any two accesses to one address of which one is a store, since
    they may be by different threads.
    """
    from triton.runtime.interpreter import GridExecutor
    from triton.runtime.interpreter import interpreter_builder as builder

    from opforge.kernels.gpu.launch import _extent

    allowed, loaded, stored, state = [], set(), set(), {}
    launch, place, empty = GridExecutor.__call__, builder.set_grid_idx, torch.empty

    def launch_noting_tensors(executor, *arguments, **keywords):
        allowed[:] = [_extent(x) for x in arguments if torch.is_tensor(x) and x.numel()]
        state["races"] = executor.fn.__name__ == "run_sweep"
        return launch(executor, *arguments, **keywords)

    def barrier():
        loaded.clear()
        stored.clear()

    def checking(access, is_store):
        def checked(pointers, *rest, **keywords):
            used = pointers.data[np.broadcast_to(rest[is_store].data, pointers.data.shape)]
            assert not used.size or any(low <= used.min() and used.max() < high for low, high in allowed)
            if state["races"]:
                own, last = set(used.tolist()), state.get("last")
                assert stored.isdisjoint(own), "no barrier after a store"
                # An update in place reads each element in the thread that stores it.
                assert not is_store or own == last or loaded.isdisjoint(own), "no barrier after a load"
                assert not is_store or len(own) == used.size, "one store writes an element twice"
                (stored if is_store else loaded).update(own)
                state["last"] = own
            return access(pointers, *rest, **keywords)

        return checked

    def spoiled(*arguments, **keywords):
        found = empty(*arguments, **keywords)
        if type(found) is torch.Tensor and found.is_cpu and not found.requires_grad:
            found.untyped_storage().fill_(255)
        return found

    monkeypatch.setattr(GridExecutor, "__call__", launch_noting_tensors)
    monkeypatch.setattr(builder, "create_barrier", barrier)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *index: barrier() or place(*index))
    monkeypatch.setattr(builder, "create_masked_load", checking(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checking(builder.create_masked_store, 1))
    monkeypatch.setattr(torch, "empty", spoiled)
