"""What the emulator has for targets other than Hopper, their matrix instructions aside."""

import numpy as np
import pytest

from jax_mma.isa.target import TARGETS
from tests.emulator.harness import DriverError, launch
from tests.emulator.processors import PROCESSORS

# Each thread copies a chunk in each of two groups, the second as zeros if the thread is odd, and
# then reads those of the thread at the other end of the block.
COPIES = """
  const Words4* source = reinterpret_cast<const Words4*>(buffers[0]);
  Words4* result = reinterpret_cast<Words4*>(buffers[1]);
  copy_async(shared + 16 * thread, source + thread, true);
  copy_async_commit(); /* first */
  copy_async(shared + 1024 + 16 * thread, thread % 2 ? nullptr : source + thread, thread % 2 == 0);
  copy_async_commit(); /* second */
  copy_async_wait<1>();
  sync_cta(); /* first */
  store_global(result + thread, load_smem<Words4>(shared + 16 * (63 - thread)));
  copy_async_wait<0>();
  sync_cta();
  store_global(result + 64 + thread, load_smem<Words4>(shared + 1024 + 16 * (63 - thread)));
"""


def run_copies(body, target="sm_80"):
    source, result = (
        np.arange(1, 257, dtype=np.uint32).reshape(64, 4),
        np.zeros((2, 64, 4), np.uint32),
    )
    launch(body, operands=[source], results=[result], target=target, threads=64)
    return source, result[:, ::-1]


def test_cp_async_copies_or_fills_with_zeros():
    source, (first, second) = run_copies(COPIES)
    np.testing.assert_array_equal(first, source)
    np.testing.assert_array_equal(second, source * (1 - np.arange(64)[:, None] % 2))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wait<1>", "wait<2>", "load .* races with an earlier cp.async"),
        ("copy_async_commit(); /* second */", "", "load .* races with an earlier cp.async"),
        ("copy_async_wait<1>", "if (lane) copy_async_wait<1>", "the copies of thread"),
        ("sync_cta(); /* first */", "sync_warp();", "races with an earlier load"),
        ("copy_async_wait<0>();", "copy_async(shared, source, true);", "cp.async .* races with"),
        ("copy_async_wait<0>();", "return;", "exits while .* the copies of thread"),
        ("source + thread, true", "source + thread + 1, true", "outside the operands"),
        ("source + thread, true", "buffers[0] + 1, true", "global address .* not aligned to 16"),
        ("(shared + 16 * thread", "(shared + 8 + 16 * thread", "cp.async .* not aligned to 16"),
    ],
)
def test_a_spoilt_copy_is_reported(old, new, message):
    assert COPIES.count(old) == 1
    with pytest.raises(DriverError, match=message):
        run_copies(COPIES.replace(old, new))


@pytest.mark.parametrize(("count", "transpose"), [(2, True), (4, False)])
def test_ldmatrix_loads_several_matrices(count, transpose):
    body = f"""
      store_smem(shared + 16 * lane, load_global(reinterpret_cast<Words4*>(buffers[0]) + lane));
      sync_warp();
      uint32_t fragments[{count}];
      load_matrices<{count}, {int(transpose)}>(fragments, shared + 16 * lane);
      for (uint32_t i = 0; i < {count}; ++i) store_global(buffers[1] + 32 * i + lane, fragments[i]);
    """
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    loaded = np.zeros_like(matrices[:count])
    launch(body, operands=[matrices], results=[loaded], target="sm_75", threads=32)
    np.testing.assert_array_equal(loaded, (matrices.mT if transpose else matrices)[:count])


@pytest.mark.parametrize(
    ("target", "expression", "expected"),
    [
        ("sm_80", "round_to_tf32(0x3F800FFF)", 0x3F801FFF),
        ("sm_80", "round_to_tf32(0xBF801000)", 0xBF802000),
        ("sm_80", "round_to_tf32(0x7F7FFFFF)", 0x7F7FFFFF),
        ("sm_80", "round_to_tf32(0xFF800000)", 0xFF800000),
        ("sm_80", "round_to_tf32(0x7F800001)", 0x7FFFFFFF),
        ("sm_80", "multiply_add_pairs<bf16>(0x3F80, 0x3F80, 0x3BC0)", 0x3F81),
        ("gfx942", "multiply_add_pairs<bf16>(0x40003F80, 0x40003F80, 0x3BC0)", 0x40803F80),
    ],
)
def test_rounding(target, expression, expected):
    result = np.zeros(1, np.uint32)
    launch(f"store_global(buffers[0], {expression});", results=[result], target=target, threads=1)
    assert result[0] == expected


@pytest.mark.parametrize(("target", "width"), [("gfx942", 64), ("gfx1201", 32)])
def test_waves_have_the_targets_width_and_lds_starts_at_zero(target, width):
    body = """
      store_smem(16 * thread, Words4{{warp_index(), lane, shared, cta_index()}});
      sync_cta();
      const Words4 opposite = load_smem<Words4>(16 * (127 - thread));
      store_global(reinterpret_cast<Words4*>(buffers[0]) + thread, opposite);
    """
    result = np.ones((128, 4), np.uint32)
    launch(body, results=[result], target=target)
    assert result[::-1].tolist() == [[t // width, t % width, 0, 0] for t in range(128)]


def test_the_blocks_barrier_does_not_wait_for_warps_that_have_exited():
    launch("if (warp % 2 == 0) sync_cta();", target="gfx942", threads=256)


@pytest.mark.parametrize(
    ("target", "body", "message"),
    [
        ("gfx942", "if (lane == 0) store_smem(0, 0);", r"earlier store \(warp 0"),
        ("gfx942", "load_smem<int>(16384);", "out of range"),
        ("gfx942", "if (lane < 32) warp_index();", "needs a whole warp"),
        ("sm_80", "if (warp) sync_cta(); else sync_threads(1, 64);", "which 3 of 4 warps"),
        ("sm_75", "copy_async_commit();", "sm_75 has no cp.async"),
        ("sm_70", "load_matrix_transposed(shared);", "sm_70 has no ldmatrix"),
        ("sm_89", "uint32_t r[2]{}; store_matrices<2, false>(r, shared);", "sm_89 has no stmatrix"),
    ],
)
def test_a_faulty_kernel_is_reported(target, body, message):
    with pytest.raises(DriverError, match=message):
        launch(body, target=target)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("gfx942", {"shared_bytes": 65537}, "hipErrorInvalidValue: .*limit of 65536"),
        ("gfx942", {"blocks": 2**25}, r"2\^32 threads or more"),
        ("sm_86", {"opt_in_bytes": 101377}, "device's limit of 101376"),
        ("sm_86", {"blocks": 2, "cluster": 2}, "cluster is 2, outside 1 to 1"),
    ],
)
def test_an_illegal_launch_is_refused(target, options, message):
    with pytest.raises(DriverError, match=message):
        launch("", target=target, **options)


def test_lds_needs_no_opt_in():
    launch("load_smem<int>(163836);", target="gfx950", shared_bytes=163840)


def test_every_gpu_target_is_emulated_with_the_shared_memory_that_the_planner_assumes():
    planned = {name: t.smem_bytes for name, t in TARGETS.items() if t.vendor != "cpu"}
    assert planned == {name: processor.shared_bytes for name, processor in PROCESSORS.items()}
