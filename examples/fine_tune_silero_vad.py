"""Teaches Silero VAD to hear speech through a noise, and writes a file that replaces the original.

The labels are the model's own decisions on the clean speech. It needs what silero_vad_demo.py does.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import silero_vad.utils_vad
import soxr
import torch
import torch.nn.functional as F

import onnxrnn
from silero_vad_demo import RATE, DemoError, babble, find_model, read_audio

FRAMES = {16_000: 512, 8_000: 256}  # each rate has a network of its own in the file
CLIP_FRAMES, CLIPS = 48, 16
TRAINED_SHARE = 0.7  # of each recording; the rest is held out


def generate_speech(rng: np.random.Generator) -> np.ndarray:
    phrases = ("".join(rng.choice(list("aeiou"), rng.integers(3, 7))) for _ in range(12))
    pauses = np.zeros(RATE // 2)
    return np.concatenate([part for each in phrases for part in (babble(each, rng), pauses)])


def generate_noise(rng: np.random.Generator) -> np.ndarray:
    """A loud motor whose speed wanders."""
    speed = np.interp(np.arange(20 * RATE) / RATE * 3, np.arange(61), rng.uniform(90, 220, 61))
    return 0.3 * (np.cumsum(speed) / RATE % 1 - 0.5) + 0.03 * rng.standard_normal(speed.size)


def split(recordings: list[np.ndarray], rate: int) -> list[torch.Tensor]:
    """The audio to train on, and that to hold out."""
    resampled = (soxr.resample(each.astype(np.float32), RATE, rate) for each in recordings)
    parts = zip(*(np.split(x, [int(TRAINED_SHARE * x.size)]) for x in resampled), strict=True)
    return [torch.from_numpy(np.concatenate(each)) for each in parts]


def random_clips(audio: torch.Tensor, rate: int, count: int) -> torch.Tensor:
    length = CLIP_FRAMES * FRAMES[rate]
    if len(audio) < length:
        raise DemoError("the speech and the noise must each last 6 s or more")
    return audio.unfold(0, length, 1)[torch.randint(len(audio) - length + 1, (count,))]


def probabilities(whole: torch.nn.Module, clips: torch.Tensor, rate: int) -> torch.Tensor:
    """[clips, frames]. Each frame begins with the last eighth of the one before."""
    size, context = FRAMES[rate], FRAMES[rate] // 8
    frames = F.pad(clips, (context, 0)).unfold(1, context + size, size).transpose(0, 1)
    return whole(frames, torch.zeros(2, len(clips), 128))[0].squeeze(2).T


def fine_tune(source: Path, output: Path, rate: int, speech: list, noise: list, steps: int):
    """Writes the best weights. Returns held-out clips, their labels and the results."""
    module = onnxrnn.convert(source, constants={"sr": rate}, trainable=["*encoder*", "*decoder*"])
    whole = onnxrnn.over_time(module, {"state": "stateN"})
    teacher = onnxrnn.freeze(whole)
    trained, held_out = zip(split(speech, rate), split(noise, rate), strict=True)

    def batch(sources: tuple, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        clean, added = (random_clips(each, rate, count) for each in sources)
        clean[::4] = 0  # noise alone
        added *= 0.5 + torch.rand(count, 1)
        return clean + added, (probabilities(teacher, clean, rate) > 0.5).float()

    test_clips, test_labels = batch(held_out, 4 * CLIPS)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4)
    best_loss, best, best_step = torch.inf, None, 0
    for step in range(steps + 1):
        if step % 10 == 0 or step == steps:
            with torch.no_grad():
                found = probabilities(whole, test_clips, rate)
            loss = F.binary_cross_entropy(found, test_labels)
            print(f"{rate:5} Hz, step {step:3}: held-out loss {loss:.3f}")
            if loss < best_loss:  # a short recording is soon learned by heart
                best_loss, best, best_step = loss, found, step
                onnxrnn.update_onnx(source, module, output)
        if step < steps:
            clips, labels = batch(trained, CLIPS)
            optimizer.zero_grad()
            F.binary_cross_entropy(probabilities(whole, clips, rate), labels).backward()
            optimizer.step()
    if not best_step:
        print(f"{rate:5} Hz: no step helped, so the weights stay. Try more speech or louder noise.")
    return test_clips, test_labels, best


def run(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rng, original = np.random.default_rng(0), find_model()
    speech = [*map(read_audio, options.speech)] or [generate_speech(rng)]
    noise = [*map(read_audio, options.noise)] or [generate_noise(rng)]
    source, tests = original, {}
    for rate in FRAMES:
        tests[rate] = fine_tune(source, options.output, rate, speech, noise, options.steps)
        source = options.output  # the second rate's weights join the first's

    print(f"\nWrote {options.output}. Held-out frames that are right in silero-vad's own wrapper:")
    for rate, (clips, labels, expected) in tests.items():
        old, new = (
            silero_vad.utils_vad.OnnxWrapper(str(path), force_onnx_cpu=True).audio_forward(
                clips, rate
            )
            for path in (original, options.output)
        )
        before, after = (((x > 0.5) == labels).float().mean() for x in (old, new))
        difference = (new - expected).abs().max()
        print(f"{rate:5} Hz: {before:.0%} before, {after:.0%} after; {difference:.1e} from PyTorch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    for kind, text in (("speech", "clean speech, with pauses"), ("noise", "noise without speech")):
        parser.add_argument(
            f"--{kind}", type=Path, nargs="+", default=[], help=f"{text} (default: generated)"
        )
    parser.add_argument("--steps", type=int, default=40, help="for each rate (default: 40)")
    try:
        run(parser.parse_args())
    except (DemoError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
