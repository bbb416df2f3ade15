"""Numba as a front end alone: a function becomes LLVM IR, and nothing more.

Numba would optimise every small function, make machine code of it, and do both again inside each caller. That is over a
third of its time, and no use here, where only a whole kernel ever runs. So Python cannot call these functions.
"""

from typing import Any

from numba.core import codegen, compiler, compiler_machinery, typed_passes


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Each function is still simplified by itself. Without that, a driver's step is some nanoseconds slower."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "opforge_lowering"

    def run_pass(self, state: Any) -> Any:
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        changed = super().run_pass(state)
        # Callers find a function by its entry point, which must be a built-in function of its own.
        state["cr"] = state["cr"]._replace(cfunc=object().__sizeof__)
        state.targetctx.insert_user_function(state["cr"].cfunc, state["cr"].fndesc, [state.library])
        return changed


class FrontEnd(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_Lowering if own is typed_passes.NativeLowering else own, why) for own, why in manager.passes
        ]
        manager.finalize()
        return [manager]
