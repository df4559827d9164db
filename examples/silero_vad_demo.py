"""Streams audio through Silero VAD in onnxrnn, beside ONNX Runtime and stock onnx2fx.

Needs `pip install onnxruntime soundfile soxr` and `pip install --no-deps silero-vad==6.2.3`.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx2fx
import onnxruntime
import soundfile
import soxr
import torch

import onnxrnn.importers.onnx2fx

# From release 6.3, the model spells its LSTM out in Gemm nodes, which leaves nothing to replace.
INSTALL_MODEL = "pip install --no-deps silero-vad==6.2.3"
RATE = 16_000
FRAME = 512  # new samples in each call
CONTEXT = 64  # samples repeated from the frame before
STATE_SHAPE = (2, 1, 128)
SPEECH_STARTS_AT, SPEECH_ENDS_BELOW = 0.5, 0.35
LONGEST_PAUSE_IN_SPEECH = 0.1  # seconds

# (audio, state) -> (speech probability, next state)
Step = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class DemoError(Exception):
    """A problem that the user can mend."""


def has_lstm(graph: onnx.GraphProto) -> bool:
    return any(
        node.op_type == "LSTM" or any(has_lstm(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


def find_model() -> Path:
    # Importing the package would pull in dependencies that only its own helpers need.
    spec = importlib.util.find_spec("silero_vad")
    if spec is None or spec.origin is None:
        raise DemoError(f"the model is missing: run `{INSTALL_MODEL}`")
    path = Path(spec.origin).parent / "data" / "silero_vad.onnx"
    if not path.is_file() or not has_lstm(onnx.load(path).graph):
        raise DemoError(f"{path} is not a model with an LSTM node: run `{INSTALL_MODEL}`")
    return path


def read_audio(path: Path) -> np.ndarray:
    """A sound file as mono float32 samples at 16 kHz."""
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise DemoError(f"cannot open {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise DemoError(f"cannot read {path} as audio: {error.error_string}") from None
    if not np.isfinite(channels).all():
        raise DemoError(f"{path} holds samples that are NaN or infinite")
    audio = channels.mean(axis=1)
    if rate != RATE:
        audio = soxr.resample(audio, rate, RATE)
    if audio.size == 0:
        raise DemoError(f"{path} holds no samples")
    return audio


def babble(vowels: str, rng: np.random.Generator) -> np.ndarray:
    """A robot's phrase, one syllable for each vowel: a buzz of harmonics under moving formants."""
    formants_of = {
        "a": (730, 1090, 2440),
        "e": (530, 1840, 2480),
        "i": (270, 2290, 3010),
        "o": (570, 840, 2410),
        "u": (300, 870, 2240),
    }
    closed_lips, bandwidths, syllables_a_second = (250, 1000, 2300), (80, 100, 140), 4.5

    syllable = np.arange(int(len(vowels) / syllables_a_second * RATE)) / RATE * syllables_a_second
    opening = np.abs(np.sin(np.pi * syllable)) ** 0.7
    pitch = 150 - 45 * syllable / len(vowels) + 14 * np.sin(2.3 * syllable)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    targets = np.array([formants_of[vowel] for vowel in vowels])[syllable.astype(int)]
    formants = closed_lips + opening[:, None] * (targets - closed_lips)

    voice = np.zeros_like(phase)
    for harmonic in range(1, 40):
        frequency = harmonic * pitch[:, None]
        resonance = formants**2 / (formants**2 - frequency**2 + 1j * frequency * bandwidths)
        voice += (resonance.prod(axis=1) * np.exp(1j * harmonic * phase)).real / harmonic
    voice = voice / np.abs(voice).max() + 0.005 * rng.standard_normal(voice.size)
    return 0.4 * voice * (0.15 + 0.85 * opening)


def generate_audio() -> np.ndarray:
    """Two phrases, at 1.0 to 2.8 s and 5.3 to 6.9 s, with a beep between them that is no speech."""
    rng = np.random.default_rng(0)
    beep = 0.2 * np.sin(2 * np.pi * 1000 * np.arange(RATE // 2) / RATE)
    pause = np.zeros(RATE)
    first, second = babble("aeioaiua", rng), babble("oaieuae", rng)
    audio = np.concatenate([pause, first, pause, beep, pause, second, pause])
    return (audio + 0.001 * rng.standard_normal(audio.size)).astype(np.float32)


def torch_step(module: Callable, takes_rate: bool = True) -> Step:
    rate = [torch.tensor(RATE)] if takes_rate else []

    def step(audio: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probability, next_state = module(torch.from_numpy(audio), torch.from_numpy(state), *rate)
        return probability.numpy(), next_state.numpy()

    return step


def ort_step(model: Path) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    rate = np.array(RATE, np.int64)
    return lambda audio, state: session.run(None, {"input": audio, "state": state, "sr": rate})


@torch.inference_mode()
def stream(step: Step, audio: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Each frame's speech probability, and the seconds that it took."""
    padded = np.pad(audio, (CONTEXT, -audio.size % FRAME))
    state = np.zeros(STATE_SHAPE, np.float32)
    step(padded[None, : CONTEXT + FRAME], state)  # the first call pays for one-off set-up
    probabilities, seconds = [], []
    for start in range(0, audio.size, FRAME):
        began = time.perf_counter()
        probability, state = step(padded[None, start : start + CONTEXT + FRAME], state)
        seconds.append(time.perf_counter() - began)
        probabilities.append(probability.item())
    return np.array(probabilities), seconds


@torch.inference_mode()
def label_recording(module: torch.nn.Module, audio: np.ndarray) -> tuple[np.ndarray, float]:
    """Each frame's speech probability from one call, and the seconds that it took for a frame."""
    padded = torch.from_numpy(np.pad(audio, (CONTEXT, -audio.size % FRAME)))
    frames, state = padded.unfold(0, CONTEXT + FRAME, FRAME)[:, None], torch.zeros(STATE_SHAPE)
    whole = onnxrnn.freeze(onnxrnn.over_time(module, {"state": "stateN"}))
    whole(frames[:1], state)  # the first call makes the plan
    began = time.perf_counter()
    probabilities, _ = whole(frames, state)
    return probabilities.flatten().numpy(), (time.perf_counter() - began) / len(frames)


def find_segments(probabilities: np.ndarray, duration: float) -> list[tuple[float, float]]:
    """The start and end of each stretch of speech, in seconds."""
    segments: list[tuple[float, float]] = []
    speaking = False
    for frame, probability in enumerate(probabilities):
        speaking = probability >= (SPEECH_ENDS_BELOW if speaking else SPEECH_STARTS_AT)
        if speaking:
            start, end = frame * FRAME / RATE, min((frame + 1) * FRAME / RATE, duration)
            if segments and start - segments[-1][1] <= LONGEST_PAUSE_IN_SPEECH:
                start = segments.pop()[0]
            segments.append((start, end))
    return segments


def run_demo(wav: Path | None) -> None:
    model = find_model()
    audio = generate_audio() if wav is None else read_audio(wav)
    duration = audio.size / RATE
    print(f"Silero VAD on {duration:.2f} s of {wav or 'generated audio'}")

    torch.set_num_threads(1)
    stock = onnx2fx.convert(str(model))
    onnxrnn.importers.onnx2fx.register()
    ours = onnx2fx.convert(str(model))
    onnxrnn.importers.onnx2fx.unregister()

    module = onnxrnn.convert(model, constants={"sr": RATE})
    probabilities, at_once = label_recording(module, audio)
    fused = onnxrnn.fuse(module, (torch.zeros(1, CONTEXT + FRAME), torch.zeros(STATE_SHAPE)))
    steps = {
        "onnxrnn, fused": torch_step(fused, takes_rate=False),
        "ONNX Runtime": ort_step(model),
        "onnx2fx with onnxrnn": torch_step(ours),
        "stock onnx2fx": torch_step(stock),
    }
    results = {name: stream(step, audio) for name, step in steps.items()}
    labels = [probabilities, *(each for each, _ in results.values())]

    segments = find_segments(probabilities, duration)
    print("\nSpeech segments:" if segments else "\nNo speech found.")
    for start, end in segments:
        print(f"  {start:6.2f} s to {end:6.2f} s")
    difference = max(np.abs(each - results["ONNX Runtime"][0]).max() for each in labels)
    print(f"\nLargest difference from ONNX Runtime: {difference:.1e}")
    print(f"\nTime per {1000 * FRAME // RATE} ms frame on one thread: median, 99th percentile")
    for name, (_, seconds) in results.items():
        median, tail = np.percentile(seconds, [50, 99]) * 1e6
        print(f"  {name:22}{median:6.0f} us{tail:8.0f} us")
    print(f"\nThe whole recording in one call of over_time: {at_once * 1e6:.0f} us per frame")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--wav",
        type=Path,
        metavar="FILE",
        help="a recording in any rate, channel count and sample format (default: generated audio)",
    )
    try:
        run_demo(parser.parse_args().wav)
    except DemoError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
