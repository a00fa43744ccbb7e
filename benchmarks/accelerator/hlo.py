"""Compiles a function for an H100 without one, and counts the costs in the optimised HLO.

The process needs ``JAX_PLATFORMS=cpu`` and the directory of ``install_cuda_plugin`` on its path.
"""

import importlib.util
import math
import mmap
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

TARGET_DEVICE = b"NVIDIA H100 80GB HBM3"
CONTROL_FLOW = ("while", "conditional", "call")
WITHOUT_KERNEL = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}$", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(,.*|)$", re.MULTILINE)
_CALLEES = re.compile(r"(?:body|condition|_computation|to_apply)=%[\w.-]+|_computations=\{.*?\}")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class ProgramCost(NamedTuple):
    """A program's static cost. A loop's body and each branch of a conditional count once."""

    kernel_count: int
    loop_count: int  # of the loops whose trip count depends on the data
    bytes: int  # of every kernel's whole operands and results


def compile_for_h100(function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> str:
    """Return the optimised HLO, without autotuning. Only the arguments' shapes and dtypes count."""
    jax.devices()  # Discovers the plugin.
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_read_target_config(), topology="1x1x1"
    )
    mesh = jax.sharding.Mesh(topology.devices, "devices")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    lowered: Any = jax.jit(function, **jit_options).lower(*shapes)
    return lowered.compile({"xla_gpu_autotune_level": 0}).as_text()


def count_costs(hlo: str) -> ProgramCost:
    """Sum over the entry computation and those that its control flow reaches."""
    bodies, pending = {}, []
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        bodies[name] = body
        pending += [name] * bool(is_entry)
    kernel_count = loop_count = byte_count = 0
    while pending:
        result_bytes: dict[str, int] = {}
        body = bodies.pop(pending.pop(), "")
        for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body):
            result_bytes[name] = sum(_iterate_array_bytes(shape))
            if opcode in CONTROL_FLOW:
                pending += _NAME.findall(" ".join(_CALLEES.findall(attributes)))
                loop_count += opcode == "while" and "known_trip_count" not in attributes
            elif opcode not in WITHOUT_KERNEL:
                kernel_count += 1
                byte_count += sum(result_bytes[key] for key in [name, *_NAME.findall(operands)])
    return ProgramCost(kernel_count, loop_count, byte_count)


def _iterate_array_bytes(shape: str) -> Iterator[int]:
    for dtype, dimensions in _ARRAY.findall(shape):
        bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
        yield bits * math.prod(int(size) for size in dimensions.split(",") if size) // 8


def _read_target_config() -> str:
    """Extract the target's description, a text protobuf in a C string of the plugin's library."""
    spec: Any = importlib.util.find_spec("jax_plugins.xla_cuda13")
    package = Path(spec.origin).parent
    with (
        (package / "xla_cuda_plugin.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        offset = library.find(b'device_description_str: "%b"' % TARGET_DEVICE)
        if offset < 0:
            raise LookupError(f"the CUDA plugin in {package} does not describe {TARGET_DEVICE!r}")
        start, end = library.rfind(b"gpu_device_info {", 0, offset), library.find(b"\0", offset)
        return library[start:end].decode()
