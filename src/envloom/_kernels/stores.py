"""Refuses a kernel that would drop a fraction, as after ``state={"x": 0}`` for ``0.0``."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any

from __future__ import annotations

from numba.core import ir, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import AnalysisPass, register_pass
from numba.core.errors import TypingError
from numba.core.typed_passes import NopythonTypeInference


@register_pass(mutates_CFG=False, analysis_only=True)
class _NoDroppedFractions(AnalysisPass):
    _name = "envloom_no_dropped_fractions"

    def __init__(self):
        super().__init__()

    def run_pass(self, state):
        for block in state.func_ir.blocks.values():
            for store in block.find_insts((ir.SetAttr, ir.SetItem, ir.StaticSetItem)):
                target, value = (state.typemap[v.name] for v in (store.target, store.value))
                if isinstance(store, ir.SetAttr) and isinstance(target, types.Record):
                    target = target.typeof(store.attr)
                held, given = (getattr(kind, "dtype", kind) for kind in (target, value))
                if isinstance(given, types.Float) and held in _WHOLE:
                    raise TypingError(
                        f"a {given} is stored where the type is {held}: declare that as a float, "
                        "or round the value with int()",
                        store.loc,
                    )
        return False


_WHOLE = {*types.integer_domain, types.boolean}


class ExactStores(CompilerBase):
    def define_pipelines(self):
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_NoDroppedFractions, NopythonTypeInference)
        passes.finalize()
        return [passes]
