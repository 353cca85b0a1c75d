"""Each check of the emulator fires: on a sound kernel with one line spoilt, or on a tiny one."""

import numpy as np
import pytest

from tests.emulator.harness import DriverError, TensorMap, launch, wgmma_header

WGMMA = wgmma_header(
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16",
    "{a_descriptor}, {b_descriptor}, 1, 1, 1, 0, 0",
    registers=4,
)

# Warp 4 of each of two blocks loads half a tile into both, twice, through a ring of one stage.
# The warpgroup sums the tile's products with itself, and stores the sums through shared memory.
PIPELINE = """
  const SmemAddress tile = shared, staged = shared + 8192;
  const SmemAddress full = shared + 12288, empty = full + 8;
  if (thread == 0) {
    mbarrier_init(full, 1);
    mbarrier_init(empty, 8);
    fence_mbarrier_init();
  }
  sync_cluster(); /* start */
  if (warp == 4) {
    if (elect_one()) {
      for (uint32_t step = 0; step < 2; ++step) {
        mbarrier_wait(empty, step ^ 1);
        mbarrier_arrive_expecting(full, 8192);
        tma_load_multicast(tile + 4096 * rank, maps[0], {0, 32 * rank, step}, full, 0b11, 0);
      }
    }
  } else {
    const uint64_t descriptor = 1ull << 62 | 64ull << 32 | (tile & 0x3FFFF) >> 4;
    float d[4] = {};
    for (uint32_t step = 0; step < 2; ++step) {
      mbarrier_wait(full, step);
      wgmma_fence();
      multiply(d, descriptor, descriptor);
      wgmma_commit();
      wgmma_wait<0>();
      if (lane < 2) mbarrier_arrive(map_to_cta(empty, lane));
    }
    for (int i = 0; i < 4; ++i) store_smem(staged + 16 * thread + 4 * i, d[i]);
    fence_async_proxy();
    sync_threads(1, 128);
    if (thread == 0) {
      tma_store(maps[1], {0, 0, rank}, staged);
      tma_store_commit();
      tma_store_wait_read<0>();
    }
  }
  sync_cluster(); /* end */
"""


def run_pipeline(body):
    ones = np.full((2, 64, 64), 0x3F80, np.uint16)
    sums = np.zeros((2, 128, 4), np.float32)
    maps = [TensorMap(ones, (1, 32, 64), 128), TensorMap(sums, (1, 128, 4))]
    launch(
        body,
        operands=[ones],
        results=[sums],
        maps=maps,
        instruction=WGMMA,
        blocks=2,
        cluster=2,
        threads=160,
    )
    return sums


def spoilt_pipeline(old, new):
    assert PIPELINE.count(old) == 1
    return PIPELINE.replace(old, new)


def test_the_sound_pipeline_passes():
    assert (run_pipeline(PIPELINE) == 32).all()


def test_an_accumulator_read_in_flight_is_nan():
    body = spoilt_pipeline("wgmma_wait<0>();", "float early = d[0]; wgmma_wait<0>(); d[0] = early;")
    assert np.isnan(run_pipeline(body)[..., 0]).all()


SPOILT_LINES = [
    # Barriers
    ("mbarrier_init(full, 1);", "", "mbarrier 0x3400 of block . is not initialised"),
    ("fence_mbarrier_init();", "", "signal .* may miss an earlier mbarrier_init"),
    ("sync_cluster(); /* start */", "", "races with an earlier mbarrier_init"),
    (
        "sync_cluster(); /* start */",
        "store_to_cluster(map_to_cta(tile, 1), {}, map_to_cta(full, 1));",
        "before that block has started",
    ),
    ("sync_cluster(); /* end */", "", "block . exits while .* in use by warp"),
    ("(empty, 8)", "(empty, 4)", "too many arrivals"),
    ("(empty, 8)", "(empty, 9)", "thread 141 waits on mbarrier 0x3408 .* 8 of 9 arrivals"),
    ("(full, 8192)", "(full, 4096)", "more bytes are loaded than expected"),
    ("(full, 8192)", "(full, 8208)", "threads 0 to 127 wait on .* 8192 of 8208 bytes"),
    ("(full, 8192)", "(full, 1 << 20)", r"more than 2\^20 - 1 bytes"),
    (
        "mbarrier_wait(full, step);",
        "mbarrier_wait(map_to_cta(full, 0), step);",
        "not in this block",
    ),
    ("staged + 16 * thread", "full", "overwrites the barrier"),
    # Loads
    (
        "mbarrier_wait(full, step);",
        "mbarrier_wait(full, 1);",
        "wgmma .* races with an earlier TMA load",
    ),
    ("mbarrier_wait(full, step);", "if (warp) mbarrier_wait(full, step);", "wgmma .* races with"),
    ("0b11", "0b111", "no block of rank 2"),
    ("0b11", "0", "names no block"),
    ("tile + 4096 * rank", "tile + 64", "not aligned to 128 bytes"),
    ("tile + 4096 * rank", "tile + 13312", "TMA load .* is out of range"),
    ("tile + 4096 * rank", "tile", "TMA load .* races with an earlier TMA load"),
    ("{0, 32 * rank, step}", "{4, 32 * rank, step}", "column 4, which is not aligned"),
    ("maps[0]", "TensorMap(maps[0])", "and not copied"),
    # Products
    ("wgmma_wait<0>();", "wgmma_wait<1>();", "TMA load .* races with an earlier wgmma"),
    ("wgmma_commit();", "", "TMA load .* races with an earlier wgmma"),
    ("wgmma_commit();", "wgmma_commit(); store_smem(tile, 0);", "store .* earlier wgmma"),
    ("wgmma_commit();", "wgmma_commit(); d[1] *= 2;", "written while its wgmma was in flight"),
    ("wgmma_commit();", "for (int i = 0; i <= !warp; ++i) wgmma_commit();", "numbers of groups"),
    ("wgmma_fence();", "", "wgmma_fence is missing before the first"),
    ("wgmma_fence();", "if (step) d[0] = 1; else wgmma_fence();", "missing between a write"),
    ("wgmma_fence();", "wgmma_fence(); d[0] += 1;", "missing between a write"),
    ("wgmma_fence();", "if (lane) wgmma_fence(); else sync_warp();", "while other lanes are at"),
    ("d, descriptor,", "d, descriptor + 2 * warp,", "different descriptors"),
    ("d, descriptor,", "d, descriptor + 8,", "not aligned to eight lines"),
    ("d, descriptor,", "d, descriptor + 7,", "past the width of its swizzle"),
    ("d, descriptor,", "d, descriptor + 1024,", "wgmma .* is out of range"),
    ("d, descriptor,", "d, descriptor | 1 << 14,", "reserved bits"),
    ("d, descriptor,", "d, descriptor | 1ull << 49,", "base offset"),
    # Stores
    ("fence_async_proxy();", "", "TMA store .* needs a proxy fence"),
    ("sync_threads(1, 128);", "", "races with an earlier"),
    (
        "fence_async_proxy();\n    sync_threads(1, 128);",
        "sync_threads(1, 128); fence_async_proxy(); sync_warp();",
        "needs a proxy fence, and then a barrier",
    ),
    ("sync_threads(1, 128);", "sync_threads(1, 160);", "at bar.sync, which 4 of 5 warps"),
    ("tma_store_commit();", "store_smem(staged, 0);", "store .* earlier TMA store"),
    ("tma_store_wait_read<0>", "tma_store_wait_read<1>", "exits while .* TMA stores of thread 0"),
    ("{0, 0, rank}", "{0, -1u, rank}", "negative coordinates"),
    ("{0, 0, rank}", "{0, 0, 0}", "never wrote byte 2048 of result 0"),
    ("tma_store(maps[1]", "tma_store(maps[0]", "outside the results, at byte 0 of operand 0"),
]


@pytest.mark.parametrize(("old", "new", "message"), SPOILT_LINES)
def test_a_spoilt_pipeline_is_reported(old, new, message):
    with pytest.raises(DriverError, match=message):
        run_pipeline(spoilt_pipeline(old, new))


FAULTY_KERNELS = [
    ("load_smem<int>(0);", "block 0, thread 0: the load at shared offset 0x0 .* out of range"),
    ("load_smem<int>(shared + 16384);", "out of range"),
    ("load_smem<Words4>(shared + 8);", "not aligned to 16 bytes"),
    ("if (lane == 0) store_smem(shared, warp);", r"store .* earlier store \(warp 0"),
    ("if (warp) store_smem(shared, 0); else load_smem<int>(shared);", "earlier load"),
    ("load_global(buffers[0] + 4);", "outside the operands, at byte 16 of operand 0"),
    ("load_global(buffers[0] - 1);", "outside the operands"),
    ("load_global((uint32_t*)((char*)buffers[0] + 2));", "not aligned to 4 bytes"),
    ("store_global((uint32_t*)nullptr, 0u);", "outside the results"),
    ("mbarrier_init(shared, 0);", "cannot count 0 arrivals"),
    ("mbarrier_init(shared, 1); mbarrier_wait(shared, 2);", "parity 2"),
    ("prefetch_tensor_map(maps[0]);", "never encoded"),
    ("tma_load(shared, maps[0], {}, map_to_cta(shared, 1), 0);", "which is in another block"),
    ("if (lane) elect_one();", "needs a whole warp"),
    ("if (lane) smem_start();", "shfl.sync needs a whole warp"),
    ("sync_threads(lane % 2, 128);", "passes 1 to bar.sync where other lanes passed 0"),
    ("sync_threads(0, 100);", "whole warps"),
    ("if (warp) dealloc_registers<40>();", "which 96 of 128 threads of the warpgroup"),
    ("dealloc_registers<20>();", "multiple of 8 from 24"),
    ("dealloc_registers<176>();", "cannot shrink from 168"),
    ("alloc_registers<160>();", "cannot grow from 168"),
    ("if (warp < 8) alloc_registers<240>(); else dealloc_registers<40>();", "has 56 to spare"),
    (
        """if (warp >= 4) return;
        float d[6] = {};
        wgmma_fence();
        for (int i = 0; i <= 2; i += 2) multiply(*(float (*)[4])(d + i), 64, 64);""",
        "part of an accumulator that is in flight",
    ),
]


@pytest.mark.parametrize(("body", "message"), FAULTY_KERNELS)
def test_a_faulty_kernel_is_reported(body, message):
    with pytest.raises(DriverError, match=message):
        launch(body, operands=[np.zeros(4, np.uint32)], instruction=WGMMA, threads=384)


def test_an_access_to_a_block_that_has_exited_is_reported():
    # The last block to reach a barrier is the first to leave it.
    body = """
      sync_cluster();
      if (rank == 0) store_to_cluster(map_to_cta(shared, 1), {}, map_to_cta(shared + 16, 1));
    """
    with pytest.raises(DriverError, match="after that block has exited"):
        launch(body, blocks=2, cluster=2, threads=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 0}, "size of the grid is 0"),
        ({"blocks": 3, "cluster": 2}, "does not divide into clusters"),
        ({"blocks": 16, "cluster": 16}, "cluster is 16, outside 1 to 8"),
        ({"threads": 160, "bound": 128}, "exceed the launch bound"),
        ({"threads": 1056, "bound": 128}, "block is 1056"),
        ({"shared_bytes": 49153}, "function's limit of 49152"),
        ({"shared_bytes": 60001, "opt_in_bytes": 60000}, "function's limit of 60000"),
        ({"opt_in_bytes": 232449}, "device's limit of 232448"),
    ],
)
def test_an_illegal_launch_is_refused(options, message):
    with pytest.raises(DriverError, match=f"CUDA_ERROR_INVALID_VALUE: .*{message}"):
        launch("", **options)


def test_the_largest_launch_is_accepted():
    launch("", blocks=8, cluster=8, threads=1024, shared_bytes=232448, opt_in_bytes=232448)


@pytest.mark.parametrize(
    ("box", "swizzle", "overrides", "message"),
    [
        ((1, 8, 8), 0, {"address": 8}, "tensor is not aligned"),
        ((1, 8, 8), 0, {"rank": 6}, "rank 6"),
        ((1, 8, 8), 0, {"extents": (64, 0, 1)}, "extent 0"),
        ((1, 8, 8), 0, {"extents": (2**32 + 1, 1, 1)}, "extent 4294967297"),
        ((1, 8, 8), 0, {"strides": (136, 1024)}, "stride of dimension 1"),
        ((1, 8, 8), 0, {"strides": (128, 2**40)}, "stride of dimension 2"),
        ((1, 8, 8), 0, {"element_strides": (1, 9, 1)}, "element stride 9"),
        ((1, 0, 8), 0, {}, "box extent 0"),
        ((1, 257, 8), 0, {}, "box extent 257"),
        ((1, 8, 4), 0, {}, "not a multiple of 16"),
        ((1, 8, 64), 64, {}, "more than its swizzle"),
        ((1, 8, 16), 64, {}, "narrower than its swizzle"),
        ((1, 8, 8), 0, {"rank": 2}, "tensor map of rank 2"),
    ],
)
def test_an_illegal_tensor_map_is_refused(box, swizzle, overrides, message):
    tensor_map = TensorMap(np.zeros((1, 8, 64), np.uint16), box, swizzle, overrides)
    with pytest.raises(DriverError, match=message):
        launch("tma_store(maps[0], {}, shared);", maps=[tensor_map])


def test_a_misaligned_tensor_map_is_refused():
    with pytest.raises(DriverError, match="map is not aligned to 64 bytes"):
        TensorMap(np.zeros((1, 8, 64), np.uint16), (1, 8, 8)).encode(destination=32)
