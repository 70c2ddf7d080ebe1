"""Builds of the kernels that `pip install` does not make: for other processors, and with sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
    ),
]

ROOT = Path(__file__).parents[2]
WITH_MODULE = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("posttrain.kernels._native", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
assert [each.name for each in module.available()] == ["amx", "avx512", "avx2", "portable"]
sys.exit(pytest.main(["-q", "-s", "-p", "no:cacheprovider", "tests/kernels/test_kernels.py"]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build(folder, *needed, **definitions):
    if missing := [tool for tool in ("cmake", *needed) if not shutil.which(tool) and not Path(tool).exists()]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    run("cmake", "-S", "native", "-B", folder, *(f"-D{name}={value}" for name, value in definitions.items()))
    run("cmake", "--build", folder, "-j2")
    return folder


def test_arm_gives_the_bits_of_x86(tmp_path):
    common = {"POSTTRAIN_CHECK": "ON", "CMAKE_BUILD_TYPE": "Release"}
    cross = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    }
    compiler = "aarch64-linux-gnu-g++"
    arm = build(tmp_path / "arm", compiler, "qemu-aarch64", CMAKE_CXX_COMPILER=compiler, **common, **cross)
    on_arm = dict(map(str.split, run("qemu-aarch64", "-cpu", "max", arm / "check").splitlines()))
    on_x86 = dict(map(str.split, run(build(tmp_path / "x86", **common) / "check").splitlines()))
    assert on_arm == {"i8mm": on_x86["avx2"], "neon": on_x86["avx2"], "portable": on_x86["portable"]}
    assert len(set(on_x86.values())) == 1
    assert run("qemu-aarch64", "-cpu", "cortex-a53", arm / "check").split() == ["portable", on_x86["avx2"]]


def test_the_kernel_tests_pass_under_sanitizers_and_on_emulated_avx512(tmp_path):
    build(
        tmp_path,
        "g++",
        "/usr/include/simde",
        POSTTRAIN_EMULATE_AVX512="ON",
        CMAKE_CXX_COMPILER="g++",
        CMAKE_CXX_FLAGS="-Og -fsanitize=address,undefined -fno-sanitize-recover=all",
        Python_EXECUTABLE=sys.executable,
        nanobind_DIR=nanobind.cmake_dir(),
    )
    # Python is not instrumented, so the runtime must be loaded first, and leaks are ignored.
    runtimes = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    assert " passed" in run(
        sys.executable, "-c", WITH_MODULE, next(tmp_path.glob("_native*.so")), env=environment
    )
