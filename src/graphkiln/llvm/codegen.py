"""Run LLVM: kernel IR in, linked machine code out."""

from collections.abc import Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm

from graphkiln.format.description import Image
from graphkiln.kernel import Function
from graphkiln.llvm.linker import link
from graphkiln.llvm.printer import print_module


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


def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def build_image(entries: Sequence[Function], machine: Machine) -> Image:
    module, target = _optimise(entries, machine)
    return link(target.emit_object(module))


def assembly(entries: Sequence[Function], machine: Machine) -> str:
    module, target = _optimise(entries, machine)
    return str(target.emit_assembly(module))


def _optimise(entries: Sequence[Function], machine: Machine) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in machine.features)
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )
    # A context of its own, so that the module's types and constants are freed with it.
    module = llvm.parse_assembly(print_module(entries, machine.triple, machine.vector_bits), llvm.create_context())
    module.data_layout = str(target.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. The light pipeline is for variables, constants and loop invariants.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(target, tuning)
    builder.getModulePassManager().run(module, builder)
    return module, target
