"""What the emulator's instructions do, wgmma aside, and its Python interface."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jax_mma.compiler.source import headers_for
from jax_mma.isa.target import TARGETS
from tests.emulator import Fault, launch_count
from tests.emulator.build import BuildError
from tests.emulator.harness import DriverError, TensorMap, launch


def words_from(body, count, **options):
    """Runs a kernel that fills `out`."""
    result = np.zeros(count, np.uint32)
    index = len(options.get("operands", ()))
    launch(f"uint32_t* out = buffers[{index}];" + body, results=[result], **options)
    return result


def elementwise(expression, *operands):
    """Of the words x, y and z."""
    operands = [np.ascontiguousarray(operand).astype(np.uint32) for operand in operands]
    count = len(operands[0])
    loads = "".join(f"uint32_t {'xyz'[i]} = buffers[{i}][i];" for i in range(len(operands)))
    store = f"store_global(out + i, uint32_t({expression}));"
    body = f"for (uint32_t i = 0; i < {count}; ++i) {{ {loads} {store} }}"
    return words_from(body, count, operands=operands, threads=1)


def as_floats(words, dtype):
    return words.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).astype(np.float32)


def test_indices():
    body = """
      const uint32_t values[] = {cta_index(), cta_count(), rank, warp_index(), lane};
      uint32_t* mine = out + 5 * (64 * cta_index() + thread);
      for (uint32_t value : values) store_global(mine++, value);
    """
    expected = [[b, 4, b % 2, t // 32, t % 32] for b in range(4) for t in range(64)]
    result = words_from(body, 4 * 64 * 5, blocks=4, cluster=2, threads=64)
    assert result.reshape(-1, 5).tolist() == expected


def test_one_lane_of_each_warp_is_elected():
    elected = words_from("store_global(out + thread, uint32_t{elect_one()});", 128)
    assert elected.reshape(4, 32).sum(axis=1).tolist() == [1, 1, 1, 1]


def test_each_block_starts_with_nan_in_shared_memory():
    body = """
      store_global(out + cta_index(), load_smem<uint32_t>(shared));
      store_smem(shared, 0u);
    """
    assert words_from(body, 2, blocks=2, threads=1).tolist() == [0xFFFFFFFF] * 2


def test_blocks_of_a_cluster_write_each_others_memory():
    body = """
      const SmemAddress barrier = shared + 16;
      mbarrier_init(barrier, 1);
      mbarrier_arrive_expecting(barrier, 16);
      sync_cluster();
      const uint32_t to = (rank + 2) % 3;
      store_to_cluster(map_to_cta(shared, to), {{0, 0, 0, 10 + rank}}, map_to_cta(barrier, to));
      mbarrier_wait(barrier, 0);
      store_global(out + rank, load_smem<Words4>(shared).word[3]);
    """
    assert words_from(body, 3, blocks=3, cluster=3, threads=1).tolist() == [11, 12, 10]


def test_barriers_do_not_wait_for_threads_that_have_exited():
    launch("if (thread >= 20) return; sync_warp(); sync_cluster();", blocks=2, cluster=2)


def test_a_ring_hands_values_from_one_warp_to_another():
    body = """
      const SmemAddress full = shared + 8, empty = shared + 16;
      if (thread == 0) mbarrier_init(full, 1), mbarrier_init(empty, 1);
      sync_threads(0, 64);
      for (uint32_t i = 0; i < 5 && lane == 0; ++i) {
        if (warp == 1) {
          mbarrier_wait(empty, ~i & 1);
          store_smem(shared, i * i);
        } else {
          mbarrier_wait(full, i & 1);
          store_global(out + i, load_smem<uint32_t>(shared));
        }
        mbarrier_arrive(warp == 1 ? full : empty);
      }
    """
    assert words_from(body, 5, threads=64).tolist() == [0, 1, 4, 9, 16]


def test_registers_pass_between_warpgroups():
    launch("if (warp < 8) alloc_registers<232>(); else dealloc_registers<40>();", threads=384)


def test_ldmatrix_transposes():
    body = """
      store_smem(shared + 4 * lane, 2 * lane | (2 * lane + 1) << 16);
      sync_warp();
      store_global(out + lane, load_matrix_transposed(lane < 8 ? shared + 16 * (7 - lane) : 0));
    """
    fragments = words_from(body, 32, threads=32).view(np.uint16)
    np.testing.assert_array_equal(fragments.reshape(8, 8), np.arange(64).reshape(8, 8)[::-1].T)


@pytest.mark.parametrize("transpose", [False, True])
def test_stmatrix(transpose):
    body = f"""
      const uint32_t pair = 2 * lane | (2 * lane + 1) << 16;
      const uint32_t pairs[] = {{pair, pair + 0x400040}};
      store_matrices<2, {int(transpose)}>(pairs, lane < 16 ? shared + 16 * lane : 0);
      sync_warp();
      for (uint32_t i = lane; i < 64; i += 32) {{
        store_global(out + i, load_smem<uint32_t>(shared + 4 * i));
      }}
    """
    stored = words_from(body, 64, threads=32).view(np.uint16).reshape(2, 8, 8)
    matrices = np.arange(128).reshape(2, 8, 8)
    np.testing.assert_array_equal(stored, matrices.mT if transpose else matrices)


def swizzle_rows(box, swizzle):
    """As the CUDA programming guide draws it: each row of 128 bytes XORs its chunks' numbers."""
    rows = box.reshape(-1, 8, 16 // box.itemsize)
    period = swizzle // 16 or 1
    return np.stack([row[np.arange(8) ^ i % period] for i, row in enumerate(rows)]).ravel()


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize(("line", "column"), [(1, 8), (15, 64), (-3, -8)])
def test_tma_load_swizzles_and_fills_with_zeros(swizzle, line, column):
    tensor = np.arange(1, 1 + 2 * 20 * 72, dtype=np.uint16).reshape(2, 20, 72)
    width = swizzle // 2 or 24
    body = """
      const uint32_t* given = buffers[1];
      const SmemAddress barrier = shared + 8192;
      mbarrier_init(barrier, 1);
      fence_mbarrier_init();
      mbarrier_arrive_expecting(barrier, given[2]);
      tma_load(shared, maps[0], {given[0], given[1], 1}, barrier, cache_policy(false));
      mbarrier_wait(barrier, 0);
      for (uint32_t i = 0; i < given[2] / 4; ++i) {
        store_global(out + i, load_smem<uint32_t>(shared + 4 * i));
      }
    """
    loaded = words_from(
        body,
        8 * width,
        operands=[tensor, np.array([column, line, 32 * width], np.int32)],
        maps=[TensorMap(tensor, (1, 16, width), swizzle)],
        threads=1,
    )
    box = np.pad(tensor[1], 64)[64 + line :, 64 + column :][:16, :width]
    np.testing.assert_array_equal(loaded.view(np.uint16), swizzle_rows(box, swizzle))


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tma_store_unswizzles_and_stays_inside_the_tensor(swizzle):
    width = swizzle // 4 or 8
    box = np.arange(8 * width, dtype=np.uint32).reshape(8, width)
    result = np.zeros((1, 5, width - 4), np.uint32)
    body = """
      for (uint32_t i = 0; i < buffers[1][0]; ++i) store_smem(shared + 4 * i, buffers[0][i]);
      fence_async_proxy();
      tma_store(maps[0], {0, 0, 0}, shared);
      tma_store_commit();
      tma_store_wait_read<0>();
    """
    launch(
        body,
        operands=[swizzle_rows(box, swizzle), np.array([box.size], np.uint32)],
        results=[result],
        maps=[TensorMap(result, (1, 8, width), swizzle)],
        threads=1,
    )
    np.testing.assert_array_equal(result[0], box[:5, :-4])


def test_multicast_reaches_the_named_blocks():
    tensor = np.full((1, 1, 4), 7, np.uint32)
    body = """
      const SmemAddress barrier = shared + 128;
      mbarrier_init(barrier, 1);
      fence_mbarrier_init();
      sync_cluster();
      if (rank == 0) tma_load_multicast(shared, maps[0], {0, 0, 0}, barrier, 0b101, 0);
      mbarrier_arrive_expecting(barrier, rank == 1 ? 0 : 16);
      mbarrier_wait(barrier, 0);
      store_global(out + rank, load_smem<uint32_t>(shared));
    """
    maps = [TensorMap(tensor, (1, 1, 4))]
    seen = words_from(body, 3, operands=[tensor], maps=maps, blocks=3, cluster=3, threads=1)
    assert seen.tolist() == [7, 0xFFFFFFFF, 7]


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("bit_cast<uint32_t>(to_float(f16{uint16_t(x)}))", np.float16),
        ("bit_cast<uint32_t>(to_float(bf16{uint16_t(x)}))", ml_dtypes.bfloat16),
        (
            "bit_cast<uint32_t>(to_float(f16{uint16_t(e4m3_pair_to_f16(x << 8) >> 16)}))",
            ml_dtypes.float8_e4m3fn,
        ),
    ],
)
def test_every_value_widens(expression, dtype):
    bits = np.arange(256 ** np.dtype(dtype).itemsize)
    widened = elementwise(expression, bits).view(np.float32)
    np.testing.assert_array_equal(widened, as_floats(bits, dtype))


@pytest.mark.parametrize(
    ("expression", "dtype", "saturates"),
    [
        ("pack<f16>(bit_cast<float>(x), 0)", np.float16, False),
        ("pack<bf16>(0, bit_cast<float>(x)) >> 16", ml_dtypes.bfloat16, False),
        ("float_to_e4m3(bit_cast<float>(x))", ml_dtypes.float8_e4m3fn, True),
        ("float_to_e5m2(bit_cast<float>(x))", ml_dtypes.float8_e5m2, True),
    ],
)
@np.errstate(over="ignore", invalid="ignore")
def test_narrowing_rounds_to_nearest_even(expression, dtype, saturates):
    ties = np.arange(2**20, dtype=np.uint32) << 12
    bits = np.concatenate([ties, ties + 1])
    limit = float(ml_dtypes.finfo(dtype).max) if saturates else np.inf
    expected = bits.view(np.float32).clip(-limit, limit).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(as_floats(elementwise(expression, bits), dtype), expected)


def test_conversion_to_int32_saturates():
    values = np.array([0.5, 1.5, -2.5, 3e9, -np.inf, np.nan], np.float32)
    result = elementwise("float_to_int32(bit_cast<float>(x))", values.view(np.uint32))
    assert result.view(np.int32).tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


def test_multiply_add_rounds_once():
    # 17 * 17 and 17 * 19 lie halfway between two bf16 values.
    columns = [[17, 17, 17, 17], [17, 17, 19, 17], [0, 1e-30, -1e-30, -288]]
    operands = np.array(columns, ml_dtypes.bfloat16).view(np.uint32)
    result = elementwise("multiply_add_pairs<bf16>(x, y, z)", *operands)
    assert result.view(ml_dtypes.bfloat16).tolist() == [288, 290, 322, 1]


def test_permute_bytes():
    assert elementwise("permute_bytes(0x13121110, 0x17161514, x)", [0x0752]) == 0x10171512


@pytest.mark.parametrize(("function", "ordered"), [("maximum", [2, 0.0]), ("minimum", [1, -0.0])])
def test_extremes_keep_nan_and_order_zeros(function, ordered):
    operands = np.array([[1, -0.0, np.nan, 1], [2, 0.0, 1, np.nan]], np.float32).view(np.uint32)
    expression = f"bit_cast<uint32_t>({function}(bit_cast<float>(x), bit_cast<float>(y)))"
    result = elementwise(expression, *operands).view(np.float32)
    assert result[:2].tobytes() == np.array(ordered, np.float32).tobytes()
    assert np.isnan(result[2:]).all()


def test_host_threads_launch_at_once_and_keep_their_own_errors():
    def fail_at_barrier(barrier):
        body = "for (int i = 0; i < 300; ++i) sync_threads(0, 128); sync_threads(*buffers[0], 128);"
        with pytest.raises(DriverError, match=f"no barrier {barrier}$"):
            launch(body, operands=[np.array([barrier], np.uint32)])

    before = launch_count()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fail_at_barrier, range(16, 32)))
    assert launch_count() == before + 16


def test_a_build_error_carries_the_compilers_message():
    with pytest.raises(BuildError, match="no_such_function"):
        launch("no_such_function();")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_function_of_arch_has_a_host_version(target):
    host = Path(__file__).parents[1]
    for name, text in headers_for(TARGETS[target]):
        if name.startswith("arch/"):
            functions = set(re.findall(r"^JAX_MMA_DEVICE [^(]*?(\w+)\(", text, re.MULTILINE))
            host_text = (host / name).read_text() + (host / "arch/builtins.cuh").read_text()
            assert functions <= set(re.findall(r"\w+", host_text)), name


def test_a_fault_changes_one_place():
    headers = {"tile/a.cuh": "x + y + y", "arch/a.cuh": "x"}
    assert Fault("tile/a.cuh", "x", "z").plant(headers)["tile/a.cuh"] == "z + y + y"
    for fault, message in [
        (Fault("tile/a.cuh", "y", "z"), "occurs 2 times"),
        (Fault("tile/a.cuh", "w", "z"), "occurs 0 times"),
        (Fault("arch/a.cuh", "x", "z"), "would be lost"),
    ]:
        with pytest.raises(ValueError, match=message):
            fault.plant(headers)
