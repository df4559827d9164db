"""Writes the Keras models of the tests, with random weights: make_keras_models.py 2|3 FOLDER

It needs tensorflow, tf_keras and tf2onnx, which nothing else here does.
"""

import importlib
import sys

import tensorflow as tf
import tf2onnx

UNITS, INPUTS = 24, 10
# For each model: its layer, its options, whether it is masked, and any fixed number of steps.
MODELS = {
    "lstm_mask": ("LSTM", {}, True, None),
    "lstm_last": ("LSTM", {"go_backwards": True, "return_sequences": False}, True, 7),
    "lstm_bi": ("LSTM", {"return_state": True}, True, None),
    "lstm_hard": (
        "LSTM",
        {"recurrent_activation": "hard_sigmoid", "activation": "softsign", "use_bias": False},
        False,
        None,
    ),
    "lstm_impl1": ("LSTM", {"implementation": 1, "activation": "elu"}, True, None),
    "lstm_linear": ("LSTM", {"activation": "linear"}, True, None),
    "gru_mask": ("GRU", {"return_state": True}, True, 7),
    "gru_before": ("GRU", {"reset_after": False, "activation": "relu"}, True, None),
    "gru_plain": (
        "GRU",
        {"recurrent_activation": "hard_sigmoid", "implementation": 1},
        False,
        None,
    ),
    "rnn_mask": ("SimpleRNN", {"activation": "softplus", "zero_output_for_mask": True}, True, None),
    "rnn_plain": (
        "SimpleRNN",
        {"activation": "leaky_relu", "return_sequences": False},
        False,
        None,
    ),
}


def main(version: str, folder: str) -> None:
    keras = importlib.import_module("tf_keras" if version == "2" else "keras")
    for name, (kind, options, is_masked, steps) in MODELS.items():
        usual = {"return_sequences": True, "bias_initializer": "random_normal"}
        layer = getattr(keras.layers, kind)(UNITS, **usual | options)
        layer = keras.layers.Bidirectional(layer) if name.endswith("_bi") else layer
        x = keras.Input((steps, INPUTS))
        model = keras.Model(x, layer(keras.layers.Masking()(x) if is_masked else x))
        tf2onnx.convert.from_function(
            tf.function(lambda x, model=model: model(x)),
            [tf.TensorSpec((None, steps, INPUTS), name="x")],
            opset=13 if is_masked else 17,
            output_path=f"{folder}/k{version}_{name}.onnx",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
