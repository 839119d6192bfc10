"""The GPU build on the emulator, and on the CUDA toolkit's stub driver, which loads and then refuses every call.

`.ci/cuda check` runs it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import replay
from lab import BINARY, Lab


@pytest.fixture(autouse=True)
def stub_driver(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["STUB_DRIVER_PATH"])


@pytest.mark.parametrize("device", ["auto", "cuda:0"])
def test_a_gpu_that_cannot_be_used_is_refused_with_the_driver_that_is_needed(tmp_path, device):
    command = [BINARY, "run", Lab(tmp_path).experiment, "--set", f"model.device={device}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    for words in ["CUDA_ERROR_STUB_LIBRARY", "driver for CUDA 13.0 (version 580 or later)", "model.device=cpu"]:
        assert words in done.stderr


def test_the_doctor_names_the_driver():
    done = subprocess.run([BINARY, "doctor", "--json"], capture_output=True)
    gpu = next(finding for finding in json.loads(done.stdout) if finding["check"] == "gpu")
    assert (done.returncode, gpu["status"]) == (1, "failed") and "version 580" in gpu["detail"]


def test_it_needs_no_curand_since_pytorch_may_not_bring_it():
    libraries = subprocess.run(["ldd", BINARY], capture_output=True, text=True, check=True).stdout
    assert "libcublas" in libraries and "libcurand" not in libraries


def test_the_cpu_build_hands_over_to_a_gpu_build_beside_it(tmp_path):
    """As in the wheel. NVIDIA's libraries are only in PyTorch's `nvidia-*` wheels."""
    shutil.copy(os.environ["CPU_BINARY"], tmp_path / "runner")
    (tmp_path / "runner-cuda-13.0").symlink_to(BINARY)

    def gpu(**environment):
        done = subprocess.run(
            [tmp_path / "runner", "doctor", "--json"], capture_output=True, env=os.environ | environment
        )
        return next(finding["detail"] for finding in json.loads(done.stdout) if finding["check"] == "gpu")

    driver, path = os.environ["STUB_DRIVER_PATH"].split(":")[0], f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert "CUDA_ERROR_STUB_LIBRARY" in gpu(LD_LIBRARY_PATH=driver, PATH=path)
    assert "there is no NVIDIA driver" in gpu(LD_LIBRARY_PATH="", PATH=path)


@pytest.mark.parametrize("options", ["--arch qwen3_5 --dtype f32", "--arch gemma3 --dtype bf16 --quantization nf4"])
def test_the_kernels_train_rightly_on_the_emulator(options, monkeypatch, capfd):
    monkeypatch.setenv("RUNNER_EMULATE_GPU", "1")
    assert replay.main([BINARY, "--device", "cuda", *options.split()]) == 0
    printed = capfd.readouterr().err
    assert "emulated GPU" in printed and "gives way" not in printed
