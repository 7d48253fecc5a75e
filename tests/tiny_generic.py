"""Tiny models of families that featshard has no code for, saved as their makers publish them."""

import numpy as np
import torch
import transformers as tf
from helpers import speech

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_WAVEFORM = _ENCODER | {"conv_dim": (16,) * 7, "num_conv_pos_embedding_groups": 4}
_WHISPER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_PARAKEET = _ENCODER | {"num_key_value_heads": 2, "subsampling_conv_channels": 8}
_LANGUAGE = _ENCODER | {"num_key_value_heads": 2, "vocab_size": 64}
_CLAP = {"depths": [1] * 4, "num_attention_heads": [1] * 4, "patch_embeds_hidden_size": 4, "hidden_size": 32}
_XCODEC2 = _ENCODER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "encoder_hidden_size": 2,
    "quantization_dim": 64,
    "semantic_model_config": {"model_type": "wav2vec2-bert", "conv_depthwise_kernel_size": 7} | _ENCODER,
}


def _xcodec(ratios):
    acoustic = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "hidden_size": 16, "model_type": "dac"}
    return {
        "acoustic_model_config": acoustic | {"downsampling_ratios": ratios, "upsampling_ratios": ratios},
        "semantic_model_config": _WAVEFORM | {"model_type": "hubert", "num_conv_pos_embeddings": 16},
        "codebook_size": 64,
        "target_bandwidths": [0.3, 0.6, 1.2],
    }


def _whisper_front_end():
    return tf.WhisperFeatureExtractor(128, chunk_length=4, return_attention_mask=True)


# The class, its config and its feature extractor.
MODELS = {
    "data2vec-audio": lambda: (
        tf.Data2VecAudioForCTC,
        tf.Data2VecAudioConfig(**_WAVEFORM),
        tf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    ),
    "wav2vec2-conformer": lambda: (
        tf.Wav2Vec2ConformerModel,
        tf.Wav2Vec2ConformerConfig(**_WAVEFORM, num_conv_pos_embeddings=16, feat_extract_norm="layer"),
        tf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    ),
    "unispeech-sat": lambda: (
        tf.UniSpeechSatModel,
        tf.UniSpeechSatConfig(**_WAVEFORM, feat_extract_norm="layer", do_stable_layer_norm=True),
        tf.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    ),
    "parakeet": lambda: (
        tf.ParakeetForCTC,
        tf.ParakeetCTCConfig(encoder_config=_PARAKEET, vocab_size=33, pad_token_id=32),
        tf.ParakeetFeatureExtractor(),
    ),
    "qwen2-audio": lambda: (
        tf.Qwen2AudioForConditionalGeneration,
        tf.Qwen2AudioConfig(audio_config=_WHISPER | {"max_source_positions": 200}, text_config=_LANGUAGE),
        _whisper_front_end(),
    ),
    "ast": lambda: (
        tf.ASTModel,
        tf.ASTConfig(**_ENCODER, max_length=200),
        tf.ASTFeatureExtractor(max_length=200),
    ),
    "clap": lambda: (
        tf.ClapModel,
        tf.ClapConfig(text_config=_ENCODER | {"vocab_size": 8}, audio_config=_CLAP, projection_dim=8),
        tf.ClapFeatureExtractor(max_length_s=2, truncation="rand_trunc"),
    ),
    "xcodec": lambda: (
        tf.XcodecModel,
        tf.XcodecConfig(**_xcodec([8, 5, 4, 2])),
        tf.DacFeatureExtractor(hop_length=320),
    ),
    "higgs-audio-v2": lambda: (
        tf.HiggsAudioV2TokenizerModel,
        tf.HiggsAudioV2TokenizerConfig(**_xcodec([8, 5, 4, 2, 3]), codebook_dim=8),
        tf.DacFeatureExtractor(sampling_rate=24_000, hop_length=960),
    ),
    "xcodec2": lambda: (tf.Xcodec2Model, tf.Xcodec2Config(**_XCODEC2), tf.Xcodec2FeatureExtractor()),
    "neucodec": lambda: (tf.NeuCodecModel, tf.NeuCodecConfig(**_XCODEC2), tf.NeuCodecFeatureExtractor()),
    "wavtokenizer": lambda: (
        tf.WavTokenizerModel,
        tf.WavTokenizerConfig(
            num_filters=4,
            hidden_size=16,
            codebook_dim=16,
            codebook_size=64,
            decoder_hidden_size=32,
            decoder_intermediate_size=32,
            decoder_num_layers=1,
        ),
        tf.WavTokenizerFeatureExtractor(),
    ),
}
ENCODERS = ["data2vec-audio", "wav2vec2-conformer", "unispeech-sat", "parakeet", "qwen2-audio"]
CODECS = [name for name in MODELS if name not in (*ENCODERS, "ast", "clap")]


def _draw_codebooks(model, front_end):
    """Draw each codebook from what reaches it, so that tokens vary with the audio."""

    def drawing(book, encode):
        def first_call(states):
            frames = states.reshape(-1, states.shape[-1])
            book.embed.copy_(frames[torch.randperm(len(frames))[: len(book.embed)]])
            book.embed += torch.randn_like(book.embed) * book.embed.std(0) / 4
            return encode(states)

        return first_call

    for module in model.modules():
        if type(module).__name__.endswith("EuclideanCodebook"):
            module.encode = drawing(module, module.encode)
    model.encode(inputs_of(front_end, speech(6) * 4)["input_values"])


def save(kind, config, front_end, folder):
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        # Fresh models have tiny weights and no biases, which would hide what padding does.
        for name, tensor in model.named_parameters():
            if tensor.ndim > 1 and "embed_positions" not in name and "original" not in name:
                torch.nn.init.kaiming_normal_(tensor, nonlinearity="linear")
            elif name.endswith("bias"):
                tensor.normal_(0, 0.003 if hasattr(model, "encode") else 0.1)
        if any(name.endswith("codebook.embed") for name in model.state_dict()):
            _draw_codebooks(model, front_end)
    model.save_pretrained(folder)
    front_end.save_pretrained(folder)
    return str(folder)


def inputs_of(front_end, wave):
    return front_end(np.array(wave), sampling_rate=front_end.sampling_rate, return_tensors="pt")
