"""Embeds a Parquet data set on a running Ray cluster. Needs the ``ray`` extra.

The actors of each node map one stored model, and their logs become one report of misses.
"""

import argparse
import socket
import tempfile
from pathlib import Path
from urllib.parse import quote

import ray
import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModel, AutoTokenizer

import primcache

ROWS = 128


class Embedder:
    def __init__(self, name, column, models, logs):
        stored = Path(models).expanduser() / f"{quote(name, safe='')}.safetensors"
        stored.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(stored.with_suffix(".lock")):  # the node's first actor stores the model
            if not stored.exists():
                plain = AutoModel.from_pretrained(name)
                primcache.optimize(plain, precision="int8", freeze=True, skip_padding=True)
                primcache.save_model(plain, stored)
        with torch.device("meta"):
            model = AutoModel.from_config(AutoConfig.from_pretrained(name))
        self.model = primcache.load_model(model, stored)
        self.tokenize, self.column = AutoTokenizer.from_pretrained(name), column
        primcache.configure(verbose=2, verbose_file=f"{logs}/{socket.gethostname()}-%p.log")

    def __call__(self, batch):
        texts = batch[self.column].tolist()
        tokens = self.tokenize(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = self.model(**tokens).last_hidden_state
        sums = (states * tokens["attention_mask"][..., None]).sum(1)
        return batch | {"embedding": torch.nn.functional.normalize(sums).numpy()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a folder for the rows with their embeddings")
    parser.add_argument("logs", help="an existing folder that all nodes share")
    parser.add_argument("--address", default="auto", help="of the cluster")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--models", default="~/.cache/primcache", help="a folder on each node")
    parser.add_argument("--column", default="text")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each actor")
    arguments = parser.parse_args()

    ray.init(arguments.address, ignore_reinit_error=True)
    logs = Path(tempfile.mkdtemp(dir=arguments.logs)).absolute()
    # Ray gives an actor whole blocks, and would read a few small files into a single one.
    rows = ray.data.read_parquet(arguments.input).repartition(target_num_rows_per_block=ROWS)
    rows.map_batches(
        Embedder,
        fn_constructor_args=(arguments.model, arguments.column, arguments.models, logs),
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        num_cpus=arguments.threads,  # Ray sets OMP_NUM_THREADS to this
        batch_size=32,
    ).write_parquet(arguments.output)

    report = primcache.report.read(*logs.iterdir())
    print(report)
    return report


if __name__ == "__main__":
    main()
