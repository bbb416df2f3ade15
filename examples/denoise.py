"""Denoise a WAV file with GTCRN twice: through a Python stream, and through a C program that needs no Python.

    python examples/denoise.py gtcrn.onnx [noisy.wav] [--out build/denoise]

The model is `stream/onnx_models/gtcrn.onnx` of github.com/Xiaobin-Rong/gtcrn. The sound is 16-bit mono at 16 kHz;
without a file, it is a hummed vowel in noise. Both results are compared with ONNX Runtime's. It needs a C compiler.
"""

import argparse
import os
import subprocess
import sys
import time
import wave
from pathlib import Path

import numpy as np

import opforge as of

RATE, SIZE, HOP = 16_000, 512, 256
WINDOW = np.sin(np.pi * np.arange(SIZE) / SIZE)
STATES = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}


def read(path):
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            sys.exit(f"{path}: the sound must be 16-bit mono at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


def write(path, sound):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.rint(sound * 32768).clip(-32768, 32767).astype("<i2").tobytes())


def hum(seconds=3):
    t = np.arange(seconds * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * t)) / RATE
    voice = sum(np.sin(k * phase) / (1 + (k * 130 / 600 - 1) ** 2) for k in range(1, 20))
    return 0.08 * voice * np.sin(2 * np.pi * t).clip(0) + 0.03 * np.random.default_rng(0).standard_normal(len(t))


def denoised(label, sound, step):
    """`step` takes one frame's spectrum and gives the clean one."""
    padded = np.pad(sound, (HOP, HOP + -len(sound) % HOP))
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, SIZE)[::HOP] * WINDOW).astype(np.complex64)
    frames = list(spectra.view(np.float32).reshape(-1, 1, 257, 1, 2))
    start = time.perf_counter()
    clean = [step(frame) for frame in frames]
    print(f"{label}: {(time.perf_counter() - start) / len(frames) * 1e6:.0f} us a frame")
    pieces = np.fft.irfft(np.reshape(clean, (-1, 514)).view(np.complex64)) * WINDOW
    return (pieces[:-1, HOP:] + pieces[1:, :HOP]).reshape(-1)[: len(sound)]


def in_onnxruntime(model):
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    states = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()[1:]}

    def step(frame):
        clean, *following = session.run(["enh", *STATES.values()], {"mix": frame, **states})
        states.update(zip(STATES, following, strict=True))
        return clean

    return step


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("noisy", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("build/denoise"))
    given = parser.parse_args(arguments)
    given.out.mkdir(parents=True, exist_ok=True)
    noisy, in_python, in_c = given.noisy or given.out / "noisy.wav", given.out / "python.wav", given.out / "c.wav"
    if noisy.resolve() in (in_python.resolve(), in_c.resolve()):
        sys.exit(f"{noisy} would be overwritten; choose another --out")
    if given.noisy is None:
        write(noisy, hum())
    sound = read(noisy)

    stream = of.compile(of.load(given.model)).stream(STATES)
    write(in_python, denoised("opforge", sound, lambda frame: stream(frame)[0]))
    expected = denoised("ONNX Runtime", sound, in_onnxruntime(given.model)).clip(-1, 1)

    states = [f"--state={name}={output}" for name, output in STATES.items()]
    subprocess.run(
        [sys.executable, "-m", "opforge", "build", given.model, given.out, "--name=gtcrn", *states], check=True
    )
    program, source = given.out.resolve() / "denoise", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I", given.out, source, given.out / "gtcrn.o", "-lm", "-o", program], check=True)
    in_c.unlink(missing_ok=True)
    subprocess.run([program, noisy, in_c], check=True)

    errors = [np.abs(read(path) - expected).max(initial=0) * 32768 for path in (in_python, in_c)]
    for path, error in zip((in_python, in_c), errors, strict=True):
        print(f"{path} is within {error:.2f} steps of 16 bits of ONNX Runtime's result")
    return int(max(errors) > 1)


if __name__ == "__main__":
    sys.exit(main())
