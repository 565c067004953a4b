"""What the emulator did during a probe."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kernel:
    name: str
    grid: tuple[int, ...]  # in workgroups
    block: tuple[int, ...]
    launches: int
    id_reads: tuple[str, ...] = ()  # on gfx12, its instructions that read the workgroup's position in the grid


@dataclass(frozen=True)
class Activity:
    """What ran in one probe, by ATen family, such as "addmm". It is empty if the probe's process died."""

    on_amd: dict[str, dict[str, int]] = field(default_factory=dict)  # calls, by operator and then by library
    on_cpu: dict[str, int] = field(default_factory=dict)  # calls on the device's tensors that no library was given
    kernels: list[Kernel] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # instructions, HIP calls and kinds of launch, by name

    @property
    def tallest(self) -> Kernel | None:
        """The launch with the most workgroups along one axis."""
        return max(self.kernels, key=lambda kernel: max(kernel.grid), default=None)

    @property
    def libraries(self) -> list[str]:
        return sorted({name for libraries in self.on_amd.values() for name in libraries})

    @property
    def ran_a_kernel(self) -> bool:
        return bool(self.on_amd or self.kernels)
