"""Real models, fused, against ONNX Runtime."""

import pytest
import torch

import onnxrnn
from onnxrnn import _cli
from programs.fusing import assert_close
from support.shared_data import shared_path, zoo_entries, zoo_entry

ONE_FRAME = ["silero_vad", "dtln_1", "dtln_aec_1", "gtcrn", "ulunas", "fastenhancer_t", "bsrnn_xxt"]
OTHERS = ["unity_hallway", "plc_nsnetv2", "ppocr_en_rec", "beatnet", "dfn3_enc", "nakdimon"]
OTHERS += ["pyannote_seg3", "pyannote_seg3_q8", "rawi_v2_q8", "cntk_scan_lstm"]


@pytest.mark.parametrize("name", ONE_FRAME + OTHERS)
@pytest.mark.quick("silero_vad", "gtcrn", "fastenhancer_t", "unity_hallway")
def test_a_real_model(name):
    path, runs = zoo_entry(name)
    inputs = [torch.tensor(x) for x in runs[-1].values()]
    module = onnxrnn.convert(path, constants=zoo_entries()[name].get("constants"))
    fused = onnxrnn.fuse(module, [torch.ones_like(x) for x in inputs])
    report = onnxrnn.verify(path, fused, inputs)
    assert report, report
    if name in ONE_FRAME:
        streams = [torch.stack([x * gain for gain in (1, 0.5, 2, 0.1, 3)]) for x in inputs]
        assert_close(
            [y[-1] for y in torch.vmap(fused)(*streams)], module(*(x[-1] for x in streams)), 1e-4
        )


@pytest.mark.parametrize("weights", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_the_command_writes_a_verified_file(weights, tmp_path, capsys):
    model, output = shared_path("models", "silero_vad.onnx"), tmp_path / "vad.onnxrnn"
    command = [
        "convert",
        str(model),
        "-o",
        str(output),
        "--constant",
        "sr=16000",
        "--freeze",
        weights,
    ]
    assert _cli.main([*command, "--shape", "input=batch,576"]) == 1 and not output.exists()
    assert "add --shape input=N,576 --shape state=2,N,128" in capsys.readouterr().err
    assert _cli.main([*command, "--shape", "input=1,576", "--shape", "state=2,1,128"]) == 0
    fused = onnxrnn.load(output)
    assert "stateN float32[2, 1, 128]" in str(fused) and f"128 to 128: {weights}" in str(fused)
    assert onnxrnn.verify(model, fused)


def test_an_input_that_chooses_a_branch_is_named():
    module = onnxrnn.convert(shared_path("models", "silero_vad.onnx"))
    with pytest.raises(RuntimeError, match=r"To give \['sr'\] constant values, use convert's"):
        onnxrnn.fuse(module, (torch.zeros(1, 576), torch.zeros(2, 1, 128), torch.tensor(16000)))
