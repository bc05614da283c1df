"""Each rule of the validator reports a fault that is planted for it."""

import pytest

from tileops.validator import validate
from tileops.validator.command import main
from tileops.validator.levels import RULES

SPEC, OPS, CALL = "spec.yaml", "ops.py", "call_spec.py"
KERNEL, INIT, PROJECT, BENCH = "kernels/scale.py", "sample/__init__.py", "pyproject.toml", "bench_scale.py"
BACKWARD_STATUS = "ScaleBwdOp:\n  family: sample\n  status: "
PLANNED = """
Planned:
  family: sample
  status: spec-only
  signature: {inputs: {}, outputs: {y: {dtype: bool, shape: []}}}
"""
INIT_OF_FORWARD = """\
    def __init__(self, factor=2.0, *, target=None):
        self.factor = factor
        super().__init__(target=target)
"""
SHIFT = "      shift: {type: int, default: 0}\n"
SHIFT_BY_NAME = "      shift: {type: int, default: 0, kw_only: true}\n"
FACTOR = "factor: float = 2.0"
DERIVED_ENTRY = KERNEL, "def entry_for", "def unused"
GROUP = "src/tileops/sample/kernels/group"
# The backward op loses its param and its constructor, and gains an annotated attribute.
NO_PARAMS = [
    (SPEC, "    params:\n      factor: {type: float, default: 2.0}  # As the forward's.\n", ""),
    ("reference.py", "(grad_y, *, factor)", "(grad_y, *, factor=2.0)"),
    (
        OPS,
        f"{INIT_OF_FORWARD}        self.scale = ScaleFwdOp(factor, target=target)\n",
        "    by: float = 2.0\n",
    ),
]


def renamed_interface(name):
    return [(CALL, "class ScaleFwdInterface", f"class {name}"), (CALL, "", f"\nScaleFwdInterface = {name}\n")]


def annotated(*lines, params=""):
    """The edits that give ScaleFwdOp these lines in place of its ``__init__``, and its spec more params."""
    return [
        (OPS, INIT_OF_FORWARD, "".join(f"    {line}\n" for line in lines)),
        (
            OPS,
            "from tileops.core",
            "from dataclasses import KW_ONLY\nfrom typing import ClassVar\nfrom tileops.core",
        ),
        (SPEC, "default: 2.0}\n", f"default: 2.0}}\n{params}"),
        ("reference.py", "*, factor)", "*, factor, **others)"),
    ]


def in_subfolder(text):
    return [(f"{GROUP}/__init__.py", "", ""), (f"{GROUP}/wide.py", "", text)]


FAULTS = [
    ("loads", "did you mean 'status'", [(SPEC, "status:", "staus:")]),
    ("family-name", "says family 'other'", [(SPEC, "family: sample", "family: other")]),
    ("op-name", "Planned must end in", [(SPEC, "", PLANNED)]),
    ("workloads", "needs a workload row", [(SPEC, "[{M: 4, N: 8, label: small}]", "[]")]),
    ("roofline", "needs roofline.flops", [(SPEC, "  roofline: {flops: M * N}\n", "")]),
    ("ref-api", "torch.mull, does not exist", [(SPEC, "torch.mul", "torch.mull")]),
    ("named-ops", "did you mean 'ScaleFwdOp'", [(SPEC, "op: ScaleFwdOp", "op: ScalFwdOp")]),
    ("named-ops", "which is not", [(SPEC, BACKWARD_STATUS + "implemented", BACKWARD_STATUS + "spec-only")]),
    ("backward", "takes grad, which is neither", [(SPEC, "grad_y:", "grad:")]),
    ("backward", "does not take x", [(SPEC, "saves: []", "saves: [x]")]),
    ("backward", "returns dx", [(SPEC, "grad_x:", "dx:")]),
    (
        "backward",
        "requires the param by",
        [
            (SPEC, "factor: {type: float, default: 2.0}  #", "by: {type: int} #"),
            (SPEC, "N: 8, label", "N: 8, by: 1, label"),
        ],
    ),
    ("imports", "NameError", [(OPS, "", "oops\n")]),
    ("exports", "__all__ lacks ScaleBwdOp", [(INIT, '"ScaleBwdOp", ', "")]),
    ("exports", "no subclass of Op named ScaleBwdOp", [(INIT, "import ScaleBwdOp,", "import")]),
    ("exports", "which the module does not define", [(INIT, "", '__all__ += ["ghost"]\n')]),
    ("exports", "which no spec gives", [(INIT, "", 'OldOp = ScaleFwdOp\n__all__ += ["OldOp"]\n')]),
    ("constructor", "(factor=2.0, *, target=None), not (factor=1.0", [(OPS, "factor=2.0", "factor=1.0")]),
    ("constructor", "not (factor=2.0, target=None)", [(OPS, "*, target", "target")]),
    ("constructor", "not (factor=1.0, *, target=None)", annotated("factor = 1.0")),
    ("annotated-params", "(factor=2.0), not (factor=1.0)", annotated("factor: float = 1.0")),
    ("annotated-params", "(factor=2.0), not (factor)", annotated("factor: float")),
    ("annotated-params", "(factor=2.0), not (*, factor=2.0)", annotated("_: KW_ONLY", FACTOR)),
    (
        "annotated-params",
        "not (factor=2.0, shift=0)",
        annotated(FACTOR, "shift: int = 0", params=SHIFT_BY_NAME),
    ),
    ("annotated-params", "not (shift=0, factor=2.0)", annotated("shift: int = 0", FACTOR, params=SHIFT)),
    (
        "annotated-params",
        "not (shift=0, factor=2.0)",
        [
            *annotated(FACTOR, "shift: int = 0", params=SHIFT),
            (OPS, "class ScaleFwdOp(Op)", "class Base(Op):\n    shift: int = 0\nclass ScaleFwdOp(Base)"),
        ],
    ),
    ("annotated-params", "annotate shift too", annotated(FACTOR, params=SHIFT)),
    ("annotated-params", "annotates width, which editors", annotated(FACTOR, "width: int = 4")),
    ("annotated-params", "annotates by, which editors", [*NO_PARAMS, *annotated(FACTOR)]),
    ("attributes", "keeps {'factor': 2.0", [(OPS, "self.factor = factor", "self.factor = 2.0")]),
    ("attributes", "'target': None", [(OPS, "__init__(target=target)", "__init__()")]),
    ("attributes", "must set self.factor", [(OPS, "self.factor = factor", "self.by = factor")]),
    ("forward", "must take (x, bias=None), not (x, bias)", [(OPS, "bias=None", "bias")]),
    (
        "generated-members",
        "must not define eval_roofline",
        [(OPS, "", "\n    def eval_roofline(self): ...\n")],
    ),
    ("backward-method", "must define backward", [(SPEC, "op: ScaleBwdOp, saves", "saves")]),
    ("reference", "has no function scale_bwd", [("reference.py", "scale_bwd", "backward")]),
    ("reference", "its params by name", [("reference.py", "(grad_y, *, factor)", "(grad_y)")]),
    ("functional", "no plain function uses ScaleFwdOp", [("functional.py", "", None)]),
    (
        "interfaces",
        "subclass of KernelInterface",
        [(OPS, "call_spec.ScaleFwdInterface", "call_spec.ScaleCall")],
    ),
    ("interfaces", "CallSpec in `request`", [(CALL, "request = ScaleCall", "pass")]),
    ("interfaces", "frozen dataclass", [(CALL, "@dataclass(frozen=True, kw_only=True)\n", "")]),
    ("interfaces", "docstring is the contract", [(CALL, '"""Return a new tensor."""', "...")]),
    ("interfaces", "no kernel in kernel_types", [(KERNEL, "(Kernel, ScaleFwdInterface)", "(Kernel)")]),
    ("kernels", "one of the op's interfaces", [(KERNEL, "WideKernel(AnyKernel)", "WideKernel(Kernel)")]),
    ("kernels", "does not define forward", [(KERNEL, "def forward", "def run")]),
    (
        "kernel-arguments",
        "AnyKernel takes depth, which ScaleCall does not have",
        [DERIVED_ENTRY, (KERNEL, "(self, factor)", "(self, factor, depth=2)")],
    ),
    ("kernels", "must take (x, bias), not (bias, x)", [(KERNEL, "self, x, bias", "self, bias, x")]),
    ("precedence", "over 'narrow', which", [(KERNEL, "general = False", "preferred_over = ('narrow',)")]),
    ("precedence", "several general kernels", [(KERNEL, "general = False", "pass")]),
    ("precedence", "cycle", [(KERNEL, "general = False", "general, preferred_over = False, ('wide',)")]),
    ("unfinished", "to do: launch it", [(KERNEL, "", "# TODO(ScaleFwdOp): launch it\n")]),
    ("interface-name", "must have the form", renamed_interface("ScaleInterface")),
    ("interface-name", "before the direction", renamed_interface("ScaleFwdWideInterface")),
    (
        "interface-home",
        "belongs in kernels/call_spec.py",
        [
            (
                OPS,
                "class ScaleFwdOp",
                "class WideFwdInterface(call_spec.ScaleFwdInterface): ...\nclass ScaleFwdOp",
            ),
            (OPS, ": call_spec.ScaleFwd", ": WideFwd"),
        ],
    ),
    (
        "interface-home",
        "belongs in kernels/call_spec.py",
        [
            *in_subfolder("from ..call_spec import *\nclass WideFwdInterface(ScaleFwdInterface): ...\n"),
            (KERNEL, "", None),
            (OPS, "scale import AnyKernel, WideKernel", "group.wide import WideFwdInterface"),
            (OPS, '"any": AnyKernel, "wide": WideKernel', ""),
            (OPS, ": call_spec.ScaleFwd", ": WideFwd"),
        ],
    ),
    ("benchmark-calls", "lacks compare", [(BENCH, ".compare(", ".time(")]),
    ("op-is-benchmarked", "bench.cases(ScaleBwdOp)", [(BENCH, " + bench.cases(ScaleBwdOp)", "")]),
    ("entry-point", "exactly one entry", [(PROJECT, "tileops.families", "tileops.family")]),
    ("entry-point", "src must hold tileops.other", [(PROJECT, '"tileops.sample"', '"tileops.other"')]),
    ("namespace", "would hide", [("src/tileops/__init__.py", "", "")]),
    ("typed-marker", "py.typed is missing", [("py.typed", "", None)]),
    ("parses", "syntax", [("tests/test_more.py", "", "def def\n"), ("test_contracts.py", "", None)]),
    ("import-direction", "part of the devkit", [(OPS, "", "from tileops import bench\n")]),
    ("import-direction", "depends on no op", [(KERNEL, "", "def late():\n    from .. import ops\n")]),
    ("import-direction", "depends on no op", in_subfolder("from ... import ops\n")),
    ("import-direction", "tileops.records, which is part of", [(OPS, "", "from tileops import records\n")]),
    (
        "import-direction",
        "tileops.core must not import tileops.gemm",
        [("src/tileops/core/x.py", "", "import tileops.gemm")],
    ),
    (
        "lazy-compiler",
        "importing tilelang",
        [("src/tileops/sample/kernels/x.py", "", "import tilelang.language")],
    ),
    ("dependencies", "imports pyyaml", [(OPS, "", "import yaml\n")]),
    ("dependencies", "imports tileops-norm", [(OPS, "", "def late():\n    import tileops.norm\n")]),
    ("contracts", "contract_tests", [("test_contracts.py", "", None)]),
]


SOUND = {
    "written out": [],
    "written out, with annotated attributes": [
        (OPS, "    kernel_types", "    width: int = 4\n    kernel_types")
    ],
    "written out, with an op that has no params": NO_PARAMS,
    "derived, without annotations": annotated(),
    "annotated": annotated(
        FACTOR, "width: ClassVar[int] = 4", "_: KW_ONLY", "shift: int = 0", params=SHIFT_BY_NAME
    ),
    "annotated as strings": [
        *annotated(FACTOR, "width: ClassVar[int] = 4", "_: KW_ONLY", "shift: int = 0", params=SHIFT_BY_NAME),
        (OPS, "from dataclasses", "from __future__ import annotations\nfrom dataclasses"),
    ],
    "keyword-only in a base class": [
        *annotated(FACTOR, params=SHIFT_BY_NAME),
        (
            OPS,
            "class ScaleFwdOp(Op)",
            "class Base(Op):\n    _: KW_ONLY\n    shift: int = 0\nclass ScaleFwdOp(Base)",
        ),
    ],
    "derived entry_for": [
        (KERNEL, "def entry_for", "def depth_for"),
        (KERNEL, "(self, factor)", "(self, factor, arch, depth, config)"),
    ],
    "kernels in a subfolder": [
        *in_subfolder(
            "from ..scale import AnyKernel, WideKernel\nfrom tileops.sample.kernels import call_spec\n"
        ),
        (OPS, "kernels.scale import", "kernels.group.wide import"),
    ],
}


@pytest.mark.parametrize("edits", SOUND.values(), ids=SOUND)
def test_each_form_of_the_sample_has_no_fault(plant, edits):
    assert validate(plant(*edits)[0]) == []


@pytest.mark.parametrize(("rule", "words", "edits"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_reported(plant, rule, words, edits):
    root, _ = plant(*edits)
    findings = validate(root)
    assert [f for f in findings if f.rule == rule and words in f.message and str(root) in f.where], findings


def test_every_rule_has_a_planted_fault():
    rules = {rule.__name__.replace("_", "-") for level in RULES.values() for rule in level}
    assert rules <= {fault[0] for fault in FAULTS}


def test_a_spec_only_op_has_its_code_checked_only_by_name(plant, capsys):
    root, _ = plant((SPEC, "", PLANNED.replace("Planned", "PlannedFwdOp")))
    assert main([str(root)]) == 0
    assert main([str(root), "--check-op", "ScaleFwdOp"]) == 0
    assert main([str(root), "--check-op", "PlannedFwdOp"]) == 1
    assert "no subclass of Op named PlannedFwdOp; `tileops new-op PlannedFwdOp`" in capsys.readouterr().out


def test_the_command_finds_a_workspace_s_packages_and_keeps_to_the_levels_given(plant):
    root, _ = plant((BENCH, ".compare(", ".time("))
    assert main([str(root.parent), "--level", "schema", "--level", "package"]) == 0
    assert main([str(root.parent), "--level", "bench"]) == 1


def test_a_mistake_in_the_arguments_is_not_a_pass(plant, capsys):
    root, _ = plant()
    assert main([str(root), "--check-op", "ScalFwdOp"]) == 2
    assert "did you mean 'ScaleFwdOp'" in capsys.readouterr().err
    assert main([str(root / "src")]) == 2
    assert "holds no package" in capsys.readouterr().err
