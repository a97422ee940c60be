"""The device, DDP, process groups and elastic. Nothing else uses CUDA, `torch.distributed` or torch's private API."""
