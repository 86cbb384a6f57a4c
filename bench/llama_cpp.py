"""Times a Llama model in llama.cpp, as ``llama-cpp-python`` built it for this processor."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any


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


class Context:
    """Bare ``llama_decode`` calls, which sample nothing."""

    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp as api

        api._logger.set_verbose(False)
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        self._api, self._context = api, api.llama_init_from_model(model, settings)

    def seconds(self, batches: Sequence[Sequence[int]]) -> float:
        """Of one request, whose batches of tokens follow one another."""
        api, context = self._api, self._context
        api.llama_memory_clear(api.llama_get_memory(context), False)
        start = time.perf_counter()
        for batch in batches:
            tokens = (api.llama_token * len(batch))(*batch)
            if status := api.llama_decode(context, api.llama_batch_get_one(tokens, len(batch))):
                raise RuntimeError(f"expected status 0 from llama_decode, got {status}")
            api.llama_synchronize(context)
        return time.perf_counter() - start

    def instructions(self) -> str:
        built_for = self._api.llama_print_system_info().decode()
        return " ".join(re.findall(r"((?:AVX|AMX|NEON|SVE)\w*) = 1", built_for)) or "no AVX"
