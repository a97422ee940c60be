"""Lets a real, CPU-only k2 take the simulated device's tensors. Every result is computed by k2's own CPU kernels.

It covers the pruned transducer and the zipformer's activations. k2's FSAs stay on the CPU.
"""

import _k2
import k2
import torch

from tests.gpu.simulator.cuda import on_host, ops


def _differentiable(forward_and_derivative):
    class Activation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y, derivative = forward_and_derivative(x)
            ctx.save_for_backward(derivative)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    return Activation.apply


def install():
    for name in ("mutual_information_forward", "mutual_information_backward"):
        setattr(_k2, name, on_host(getattr(_k2, name)))
    for name in ("swoosh_l", "swoosh_r"):
        for variant in (f"{name}_forward", f"{name}_forward_and_deriv"):
            setattr(k2, variant, on_host(getattr(k2, variant)))
        setattr(k2, name, _differentiable(getattr(k2, f"{name}_forward_and_deriv")))
    # The zipformer moves its ragged labels to the device, and uses them there only in padded form.
    pad = k2.RaggedTensor.pad
    k2.RaggedTensor.to = lambda self, device: self
    k2.RaggedTensor.pad = lambda self, *args, **kwargs: ops.on_device(pad(self, *args, **kwargs))
