"""Usage: write_gguf.py FOLDER FILE

Convert SmolLM2 to the format that llama.cpp reads. llama.cpp's own converter needs PyTorch, which
takes longer to install than the test takes to run.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it lets NumPy read bfloat16)
import numpy
from safetensors.numpy import load_file


def describe_model(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for source, stored in load_file(folder / "model.safetensors").items():
        name, weights = names.get_name(source, (".weight",)), stored.astype(numpy.float32)
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            # Rotary embedding pairs up a head's rows. Here the pairs are half a head apart, and
            # llama.cpp wants them side by side.
            rows = numpy.arange(len(weights)).reshape(-1, 2, head_size // 2)
            weights = weights[rows.transpose(0, 2, 1).ravel()]
        kind = gguf.GGMLQuantizationType["Q8_0" if weights.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)


def main(folder, target):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    describe_model(writer, config)
    describe_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
