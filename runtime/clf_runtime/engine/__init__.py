"""Opening ONNX files and running them with ONNX Runtime."""
