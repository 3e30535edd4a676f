"""What can be known of a Triton kernel without a GPU."""

import os
import re
import subprocess
import sys

import triton

_POINTERS = {
    "offsets_ptr": "*i64",
    "index_ptr": "*i64",
    "ranks_ptr": "*i32",
    "ends_ptr": "*i32",
    "scales_ptr": "*fp32",
    "parts_ptr": "*fp32",
}


def interpret(*pytest_arguments):
    """Run tests in their own process, since Triton reads TRITON_INTERPRET as it is imported."""
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *pytest_arguments],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
    return run.stdout


def compile_for(kernel, architecture, settings):
    """For bfloat16 tensors, with every pointer and stride a multiple of 16."""
    options = {
        key: settings.pop(key) for key in ("num_warps", "num_stages", "maxnreg") if key in settings
    }
    types = _POINTERS | dict.fromkeys(settings, "constexpr")
    signature = {
        name: types.get(name, "*bf16" if name.endswith("_ptr") else "i32")
        for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name not in settings
    }
    source = triton.compiler.ASTSource(kernel, signature, settings, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target, options)


def spilled_bytes(compiled, folder):
    binary = folder / "kernel.cubin"
    binary.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
