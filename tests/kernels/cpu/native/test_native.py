"""The C++ on its own: under sanitizers, on emulated x86 extensions, and on Arm under qemu."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from torchao_npu.kernels.cpu import library

HERE = Path(__file__).parent
SOURCES = HERE.parents[3] / "torchao_npu/kernels/cpu/csrc"
AVX2 = ["-mavx2", "-mfma"]


def needs(present, package):
    if not present:
        (pytest.fail if "TORCHAO_NPU_ALL_TESTS" in os.environ else pytest.skip)(f"needs {package}")


def passed_paths(folder, compiler, flags, path_flags, runner=()):
    common = [compiler, "-std=c++17", "-ffp-contract=off", f"-I{SOURCES}", f"-I{HERE}", *flags]
    sources = [HERE / "check.cpp", *(f for f in SOURCES.glob("*.cpp") if f.stem != "module")]
    for source in sources:
        subprocess.run(
            [*common, *path_flags.get(source.stem, ()), "-c", source], cwd=folder, check=True
        )
    subprocess.run([*common, *folder.glob("*.o"), "-pthread", "-o", folder / "check"], check=True)
    process = subprocess.run([*runner, folder / "check"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DTN_NO_UNROLL"]
    wider = {"isa_avx2": AVX2} if "avx2" in library.paths else {}
    assert passed_paths(tmp_path, "g++", flags, wider) == ["portable", *["avx2"] * len(wider)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates extensions of x86")
def test_vnni_and_avx512_on_an_emulation(tmp_path):
    needs(Path("/usr/include/simde").exists(), "libsimde-dev")
    emulated = [*AVX2, '-DTN_INTRINSICS_HEADER="emulated_x86.h"', "-Wno-psabi"]
    wider = dict.fromkeys(("isa_avx_vnni", "isa_avx512", "isa_avx512_vnni"), emulated)
    passed = passed_paths(tmp_path, "g++", ["-O1", "-DTN_NO_UNROLL"], wider)
    assert passed == ["portable", "avx-vnni", "avx512", "avx512-vnni", "avx512-vnni-winograd"]


def test_neon_under_qemu(tmp_path):
    needs(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    needs(shutil.which("qemu-aarch64"), "qemu-user")
    wider = {"isa_neon_dot": ["-march=armv8.2-a+dotprod"]}
    passed = passed_paths(
        tmp_path,
        "aarch64-linux-gnu-g++",
        ["-O2", "-static"],
        wider,
        ["qemu-aarch64", "-cpu", "max"],
    )
    assert passed == ["portable", "neon-dot"]
