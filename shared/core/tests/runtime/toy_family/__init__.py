"""A family whose kernels are plain Python, so that the whole run time can be tested on a CPU."""

import time
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from tileops.core import CallSpec, Kernel, KernelInterface, Op

launches = []
"""The kernel and the tensors of each launch."""


@dataclass(frozen=True, kw_only=True)
class ToyCall(CallSpec):
    m: int
    n: int
    factor: float = 1.0


@dataclass(frozen=True)
class Config:
    delay: float = 0.0
    error: float = 0.0


class ScaleFwdInterface(KernelInterface):
    request = ToyCall

    @abstractmethod
    def forward(self, x, bias): ...


class AccumulateFwdInterface(KernelInterface):
    request = ToyCall

    @abstractmethod
    def forward(self, total, x): ...


class ToyKernel(Kernel):
    supported_devices = ("cpu", "cuda")
    configs = (Config(),)

    def __init__(self, factor, config):
        self.factor = factor
        self.init_config(config)

    @classmethod
    def candidates(cls, call):
        return cls.configs

    def launch(self, x, *others):
        launches[:] = [*launches[-99:], (self, x, *others)]
        if self.config.delay and x.is_cuda:
            torch.cuda._sleep(int(self.config.delay * 1e8))
        elif self.config.delay:
            time.sleep(self.config.delay)


class AnyKernel(ToyKernel, ScaleFwdInterface):
    general = True

    def forward(self, x, bias):
        self.launch(x, bias)
        y = x.float() * self.factor + (self.config.error if bias is None else bias)
        return y.to(x.dtype).contiguous().view(x.shape)


class RowKernel(AnyKernel):
    general = False

    @classmethod
    def refusal(cls, call):
        return None if call.m == 1 else f"takes one row, got {call.m}"


class HopperKernel(AnyKernel):
    general = False
    supported_archs = (90,)

    @classmethod
    def refusal(cls, call):
        return None if call.m > 1 else "takes several rows"


class AccumulateKernel(ToyKernel, AccumulateFwdInterface):
    def forward(self, total, x):
        self.launch(total, x)
        total.data.add_(x.data + self.config.error)  # Like a launch, this leaves the version counter alone.


class ScaleFwdOp(Op):
    kernel_types: ClassVar = {"any": AnyKernel, "row": RowKernel, "hopper": HopperKernel}
    interfaces: ClassVar = {"scale": ScaleFwdInterface}

    def __init__(self, factor=2.0, *, target=None):
        self.factor = factor
        super().__init__(target=target)

    def forward(self, x, bias=None):
        m, n = x.shape
        return self.kernel_for("scale", ToyCall(m=m, n=n, factor=self.factor, device=x.device))(x, bias)


class ScaleBwdOp(Op):
    pass


class AccumulateFwdOp(Op):
    kernel_types: ClassVar = {"accumulate": AccumulateKernel}
    interfaces: ClassVar = {"accumulate": AccumulateFwdInterface}
    strided_inputs = ("x",)

    def forward(self, total, x):
        self.kernel_for("accumulate", ToyCall(m=x.shape[0], n=x.shape[1], device=x.device))(total, x)


class SquareFwdOp(Op):
    pass


class SquareBwdOp(Op):
    pass


class TwiceFwdOp(Op):
    factor: float = 2.0

    def __post_init__(self):
        self.scale = ScaleFwdOp(self.factor, target=self.target)

    def forward(self, x):
        return self.scale(self.scale(x))


class ViewFwdOp(Op):
    def __init__(self, axes=(1, 0), dtype=None, *, target=None):
        self.axes = axes
        self.dtype = dtype
        super().__init__(target=target)
