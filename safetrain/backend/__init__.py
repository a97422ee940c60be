"""The device, DDP, process groups and torch's private API. No other package uses `torch.cuda` or asks for CUDA."""
