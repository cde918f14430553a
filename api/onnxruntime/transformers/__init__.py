"""Of ONNX Runtime's tools for transformers, the one helper that packages use to run a model."""
