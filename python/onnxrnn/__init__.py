"""ONNX's LSTM, GRU and RNN as PyTorch operators."""
