"""The mgb2 recipe logs GPU memory through NVML, which needs a driver. This reports a machine with no GPU."""


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 0


def nvmlShutdown():
    pass
