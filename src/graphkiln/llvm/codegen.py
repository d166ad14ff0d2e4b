"""Run LLVM: kernel IR in, linked machine code out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from graphkiln.base.forks import no_fork
from graphkiln.format.description import Image
from graphkiln.kernel import Function
from graphkiln.llvm.linker import link
from graphkiln.llvm.printer import print_module
from graphkiln.runtime.platform.native import require_room

# LLVM aborts when it runs out of memory. This is about three times what it takes for a module's text.
_ROOM, _ROOM_PER_CHARACTER = 32 << 20, 60


@dataclass(frozen=True)
class Machine:
    """What to generate code for. `features` are LLVM's names for the instructions that it may use."""

    triple: str
    cpu: str
    features: tuple[str, ...]
    vector_bits: int

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]


# What every processor of an architecture can run.
BASELINES = {
    "x86_64": Machine("x86_64-unknown-linux-gnu", "x86-64", (), 128),
    "aarch64": Machine("aarch64-unknown-linux-gnu", "generic", ("neon",), 128),
}


@dataclass(frozen=True)
class Listings:
    """The code of some entries as text: LLVM IR before and after its optimiser, and assembly."""

    printed: str
    optimised: str
    assembly: str


def build_image(entries: Sequence[Function], machine: Machine, labels: Mapping[Function, str] | None = None) -> Image:
    """`labels` name functions in the image's list, in place of their own names."""
    own, needed = _compile([entry for entry in entries if not entry.shared], machine, labels or {})
    pending, shared = [*needed, *(entry for entry in entries if entry.shared)], dict[Function, bytes]()
    while pending:
        function = pending.pop()
        if function not in shared:
            shared[function], needed = _compile_shared(function, machine)
            pending += needed
    return link([own, *shared.values()], [entry.name for entry in entries])


@no_fork()
def listings(entries: Sequence[Function], machine: Machine, labels: Mapping[Function, str] | None = None) -> Listings:
    text = print_module(entries, machine.triple, machine.vector_bits, labels or {}).text
    module, target = _optimise(text, machine)
    return Listings(text, str(module), str(target.emit_assembly(module)))


@no_fork()
def _compile(
    entries: Sequence[Function], machine: Machine, labels: Mapping[Function, str]
) -> tuple[bytes, tuple[Function, ...]]:
    """An object, and the shared functions that it calls."""
    printed = print_module(entries, machine.triple, machine.vector_bits, labels)
    module, target = _optimise(printed.text, machine)
    return target.emit_object(module), printed.imports


@cache
def _compile_shared(function: Function, machine: Machine) -> tuple[bytes, tuple[Function, ...]]:
    return _compile([function], machine, {})


def _optimise(text: str, machine: Machine) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    require_room(_ROOM + _ROOM_PER_CHARACTER * len(text), "generate code")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in machine.features)
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )
    # A context of its own, so that the module's types and constants are freed with it.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(target.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. The light pipeline is for variables, constants and loop invariants.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(target, tuning)
    builder.getModulePassManager().run(module, builder)
    return module, target
