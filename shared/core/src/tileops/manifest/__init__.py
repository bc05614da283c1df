"""Op specs: reading them, and binding a call's params and tensors to their indices."""

from .binding import Binding, TensorMeta, bind, check_params, instantiate
from .contents import check_contents, make_inputs
from .discovery import families, family_specs, find_spec
from .errors import SpecError
from .loader import load_specs, parse_specs
from .model import OpSpec, TensorSpec, Workload
from .params import Param

__all__ = [
    "Binding",
    "OpSpec",
    "Param",
    "SpecError",
    "TensorMeta",
    "TensorSpec",
    "Workload",
    "bind",
    "check_contents",
    "check_params",
    "families",
    "family_specs",
    "find_spec",
    "instantiate",
    "load_specs",
    "make_inputs",
    "parse_specs",
]
