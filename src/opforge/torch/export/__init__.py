"""The built-in layers under `torch.fx` and Dynamo.

TorchScript and the ONNX exporters meet single operators too, so their support is in `arrays.torch`.
"""
