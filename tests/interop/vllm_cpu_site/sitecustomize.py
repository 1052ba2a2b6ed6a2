"""vLLM's MooncakeConnector asks for the current accelerator, which raises on a CPU."""

import torch

torch.accelerator.current_device_index = lambda: 0
