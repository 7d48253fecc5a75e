"""What transformers takes for a key that a config leaves out, for the models that run without it.

A published config has only the keys of its day. The tests compare these tables with transformers' classes.
"""

from typing import Any

_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_act": "gelu"}
_X_VECTOR = {
    "tdnn_kernel": [5, 3, 3, 1, 1],
    "tdnn_dilation": [1, 2, 3, 1, 1],
    "xvector_output_dim": 512,
    "adapter_stride": 2,
    "num_adapter_layers": 3,
}
_WAVEFORM = _BASE | {
    "layer_norm_eps": 1e-5,
    "feat_extract_norm": "group",
    "feat_extract_activation": "gelu",
    "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
    "num_conv_pos_embeddings": 128,
    "num_conv_pos_embedding_groups": 16,
    "do_stable_layer_norm": False,
}
_BERT = _BASE | {"max_position_embeddings": 512, "layer_norm_eps": 1e-12, "pad_token_id": 0}

NATIVE_CODECS = ("encodec", "dac", "mimi")
DEFAULTS: dict[str, dict[str, Any]] = {
    "wav2vec2": _WAVEFORM | _X_VECTOR | {"vocab_size": 32},
    "hubert": _WAVEFORM | {"feat_proj_layer_norm": True, "conv_pos_batch_norm": False, "vocab_size": 32},
    "wavlm": _WAVEFORM | _X_VECTOR | {"max_bucket_distance": 800, "vocab_size": 32},
    "wav2vec2-bert": _X_VECTOR
    | {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "swish",
        "layer_norm_eps": 1e-5,
        "feature_projection_input_dim": 160,
        "position_embeddings_type": "relative_key",
        "left_max_position_embeddings": 64,
        "right_max_position_embeddings": 8,
        "conv_depthwise_kernel_size": 31,
        "num_adapter_layers": 1,
    },
    "whisper": {
        "num_mel_bins": 80,
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "d_model": 384,
        "activation_function": "gelu",
    },
    "encodec": {
        "sampling_rate": 24_000,
        "target_bandwidths": [1.5, 3.0, 6.0, 12.0, 24.0],
        "upsampling_ratios": [8, 5, 4, 2],
        "num_filters": 32,
        "codebook_size": 1024,
    },
    "dac": {
        "sampling_rate": 16_000,
        "downsampling_ratios": [2, 4, 8, 8],
        "encoder_hidden_size": 64,
        "n_codebooks": 9,
        "codebook_size": 1024,
    },
    "mimi": {
        "sampling_rate": 24_000,
        "upsampling_ratios": [8, 6, 5, 4],
        "num_filters": 64,
        "num_quantizers": 32,
        "codebook_size": 2048,
        "sliding_window": 250,
    },
    "bert": _BERT,
    "distilbert": {
        "hidden_size": 768,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "activation": "gelu",
        "max_position_embeddings": 512,
    },
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _BERT | {"pad_token_id": 1}),
}

# Two names for one setting: each that a config may use, and the one that we read.
ALIASES = {
    "distilbert": {"dim": "hidden_size", "n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"},
    "whisper": {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
}
