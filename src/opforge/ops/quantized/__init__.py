"""The operators of quantised models, with ONNX's meanings. Readers use them; they are not public functions."""
