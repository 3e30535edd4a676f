from pathlib import Path

import pytest

from multilora import fused
from tests.kernel_checks import compile_for, interpret, spilled_bytes

pytestmark = pytest.mark.slow

SHARED_MEMORY_LIMIT = 99 * 1024  # The least among Ampere, Ada and Hopper cards.


def test_kernels_equal_a_plain_loop_under_the_interpreter():
    assert "skipped" not in interpret(Path(__file__).with_name("test_operator.py"))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("layers", "rank", "rows"), [(1, 4, 128), (1, 16, 19_300), (3, 16, 19_300), (3, 64, 19_300)]
)
def test_kernels_compile_onto_tensor_cores_without_spills(
    architecture, layers, rank, rows, tmp_path
):
    sizes = {"WIDTH": 4096, "RANK": rank, "LAYERS": layers, "HIDDEN_STRIDE": layers * rank}
    for kernel, settings in [
        (fused.down_kernel, fused.down_tiling(layers * rank, 2)),
        (fused.up_kernel, fused.up_tiling(layers * rank, 2)),
        (fused.outer_kernel, fused.outer_tiling(layers * rank, 2, rows)),
    ]:
        compiled = compile_for(kernel, architecture, settings | sizes)
        assert "mma" in compiled.asm["ptx"]
        assert "atom." not in compiled.asm["ptx"]
        assert compiled.metadata.shared <= SHARED_MEMORY_LIMIT
        assert spilled_bytes(compiled, tmp_path) == 0
