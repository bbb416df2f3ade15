"""Support for TorchScript, which gets no new features.

PyTorch 2.16 removed `torch.jit.trace` and `torch.jit.script`. `torch.onnx.export(dynamo=False)` still traces.
Programs are built from `arrays.torch.portable`, which `torch.fx` needs too, and `modes` says when the tracer is on.
"""
