"""The parts of bench/weights.py. Only processes that hold torch's tensors import torch."""
