"""Exporting a network to ONNX, rewriting and quantising its graph, and running it."""
