"""Times a Llama model in llama.cpp, through its ``llama-bench``, which feeds it random tokens."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

PROGRAM = shutil.which("llama-bench")


def convert(model: Any, path: Path, is_int8: bool) -> None:
    """For timing only: there is no vocabulary, and rotary pairs keep transformers' order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        types = gguf.GGMLQuantizationType
        stored = types.Q8_0 if is_int8 and weight.dim() == 2 else types.F32
        values = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(path: Path, prompt_tokens: int, new_tokens: int, threads: int) -> float:
    """Of one request, without the loading of the model."""
    options = f"-p 0 -n 0 -pg {prompt_tokens},{new_tokens} -t {threads} -r 1 -o json".split()
    finished = subprocess.run([str(PROGRAM), "-m", path, *options], capture_output=True, check=True)
    (result,) = json.loads(finished.stdout)
    return float(result["avg_ns"]) / 1e9
