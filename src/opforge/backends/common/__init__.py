"""What the ONNX and OpenVINO backends share: translating a graph into their calls, and running the result."""
