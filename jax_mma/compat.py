"""Whatever differs between JAX versions, is private, or is behaviour that JAX does not document."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import source_info_util
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

# This is for `jax.jit(inline=...)`, where in later versions True means only "while lowering".
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True  # type: ignore[attr-defined]

# Without this flag, XLA copies each layer's slice of a scanned stack for a custom call on a GPU.
SCAN_FLAG = "xla_gpu_enable_dynamic_slice_fusion"
SCAN_READS_IN_PLACE = jax.__version_info__ >= (0, 11, 2)  # whether it is on by default

# Unlike `jax.ensure_compile_time_eval`, this context also admits `jax.set_mesh`.
outside_any_trace = jax.core.eval_context

_JITTED = type(jax.jit(abs))
_CALL_PARAMETERS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    return get_opaque_trace_state() == _EAGER


def is_jitted(function: Callable[..., Any]) -> bool:
    return isinstance(function, _JITTED)


def called_jaxpr(equation: Any) -> Any:
    """The closed jaxpr for whose body the equation stands, or None."""
    return equation.params.get(_CALL_PARAMETERS.get(equation.primitive.name))


def live_equations(jaxpr: Any) -> list[Any]:
    """The equations on which the results depend."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns


def scopes_of(equation: Any) -> list[str]:
    """The named scopes round an equation, the outermost first."""
    return [scope.name for scope in equation.source_info.name_stack.stack]


def open_jaxpr(jaxpr: Any) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any], Sequence[Any]]:
    """Its equations, inputs and results, and the constants that the first inputs hold."""
    body = getattr(jaxpr, "jaxpr", jaxpr)
    return body.eqns, [*body.constvars, *body.invars], body.outvars, getattr(jaxpr, "consts", ())


def bind_equation(equation: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


@contextmanager
def context_of(equation: Any) -> Iterator[None]:
    """What is traced here keeps the equation's source line, named scopes and mesh."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        yield


def source_of(equation: Any) -> str:
    return source_info_util.summarize(equation.source_info)


def is_transposed(equation: Any) -> bool:
    """Whether the equation belongs to the backward pass of a gradient."""
    scopes = equation.source_info.name_stack.stack
    return any((type(each).__name__, each.name) == ("Transform", "transpose") for each in scopes)


def returns_filler(jaxpr: Any, place: int) -> bool:
    """Whether that result of a branch only stands in for what another branch keeps for grad."""
    equations, _, results, _ = open_jaxpr(jaxpr)
    wanted = results[place]
    for equation in reversed(equations):
        if any(output is wanted for output in equation.outvars):
            if equation.primitive.name not in ("broadcast_in_dim", "pvary"):
                return equation.primitive.name == "empty2"
            [wanted] = equation.invars
    return False


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's arguments are constants, and how many are carried."""
    if "ft_in" not in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = equation.params["ft_in"].update(equation.invars).unpack()
    return len(list(constants)), len(list(carried))


class _Quiet(tuple[Any, ...]):
    """Keeps its contents out of printed jaxprs."""

    def __repr__(self) -> str:
        return "True"


@cache
def request_for_devices() -> Any:
    """A parameter that makes JAX tell a primitive's lowering about the devices.

    JAX provides them only if it finds a custom_partitioning call in the program, and it looks into
    the jaxprs among parameters. This one is never run.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(partition=None, sharding_rule="->")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return _Quiet([jax.make_jaxpr(identity)(np.float32(0))])


def assigned_devices(ctx: Any) -> Sequence[Any]:
    return getattr(ctx.module_context.axis_context, "device_assignment", None) or ()


def automatic_device_count(ctx: Any) -> int:
    """Among how many devices XLA's partitioner will divide the code that is being lowered."""
    axis_context = ctx.module_context.axis_context
    if not isinstance(axis_context, mlir.SPMDAxisContext):
        return axis_context.num_devices
    count = axis_context.mesh.size
    for axis in axis_context.manual_axes:
        count //= axis_context.mesh.shape[axis]
    return count


def _producer(value: Any, name: str) -> Any:
    """The operation that made an MLIR value, if it has that name."""
    producer = getattr(value.owner, "operation", None)  # An argument is owned by a block.
    if producer is not None and producer.name == "sdy.sharding_constraint":
        return _producer(producer.operands[0], name)
    return producer if producer is not None and producer.name == name else None


def source_of_transpose(value: Any) -> tuple[Any, tuple[int, ...] | None]:
    """If an MLIR value is a transpose, what it is a transpose of, and the permutation."""
    if (producer := _producer(value, "stablehlo.transpose")) is None:
        return None, None
    permutation = mlir.ir.DenseI64ArrayAttr(producer.attributes["permutation"])
    return producer.operands[0], tuple(permutation)


def float32_source_of_cast(value: Any) -> Any:
    """If an MLIR value is a conversion of float32 values, those."""
    if (producer := _producer(value, "stablehlo.convert")) is None:
        return None
    source = producer.operands[0]
    return source if str(mlir.ir.RankedTensorType(source.type).element_type) == "f32" else None


def kernel_milliseconds(work: Callable[[], object]) -> list[float]:
    """CUPTI's record of every kernel that runs during `work`, whichever library launches it.

    JAX's public wrapper takes only one jitted function, and repeats its arguments. This raises
    ImportError or RuntimeError where there is no such profiler.
    """
    from jax._src.lib import mosaic_gpu

    try:
        extension = mosaic_gpu._mosaic_gpu_ext  # type: ignore[attr-defined]
        start, stop = extension._cupti_init, extension._cupti_get_timings
    except AttributeError as error:
        raise RuntimeError(f"This JAX has no CUPTI profiler: {error}") from error
    start()
    try:
        work()
    finally:
        records = stop(False)  # It stays attached, for the next turn.
    return [milliseconds for _, milliseconds in records]


def with_named_sharding(mesh: Any, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=_named(shape.sharding, shape.ndim, mesh))


def _named(sharding: Any, ndim: int, mesh: Any) -> NamedSharding:
    """Finds the whole axes of `mesh` along which each dimension of a grid of devices moves.

    JAX's own decoding is absent inside a partly manual shard_map, and fails where XLA has divided a
    dimension by part of an axis.
    """
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if not tiling.is_tiled():
        return NamedSharding(mesh, PartitionSpec())
    grid = np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())
    entries = []
    for dimension in range(ndim):
        line = np.moveaxis(grid, dimension, 0).reshape(grid.shape[dimension], -1)[:, 0]
        coordinates = dict(
            zip(mesh.axis_names, np.unravel_index(line, mesh.axis_sizes), strict=True)
        )
        moving = [
            name for name, along in coordinates.items() if len(set(along)) == mesh.shape[name] > 1
        ]
        # The major axis is the last to start moving.
        entries.append(
            tuple(sorted(moving, key=lambda name: -np.argmax(coordinates[name] > 0))) or None
        )
    return NamedSharding(mesh, PartitionSpec(*entries))
