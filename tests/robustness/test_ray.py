"""The Ray Data example, on a local instance that talks to no other host."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from support import architectures
from support.processes import run_python
from transformers import BertTokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_parquet.py"
WORDS = [f"w{index}" for index in range(60)]

DRIVER = """
import json, os, runpy, sys, ray
home = os.environ["HOME"]
ray.init(
    "local", num_cpus=4, num_gpus=0, resources={"TPU": 0}, object_store_memory=100 << 20,
    include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=os.environ["RAY_TMPDIR"],
)
ray.data.DataContext.get_current().wait_for_min_actors_s = 600  # or the first may do it all
try:
    sys.argv[1:] = f"{home}/in", f"{home}/out", f"{home}/logs", "--model", f"{home}/model"
    report = runpy.run_path(os.environ["EXAMPLE"])["main"]()
    json.dump(report.to_dict(), open(f"{home}/report.json", "w"))
finally:
    ray.shutdown()
"""


def test_actors_share_a_stored_model_and_one_report(tmp_path):
    model = architectures.build("bert", head="BertModel")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenize = BertTokenizer({token: index for index, token in enumerate(tokens)})
    for each in (model, tokenize):
        each.save_pretrained(tmp_path / "model")
    texts = [" ".join(WORDS[row % 41 :][: 1 + row % 19]) for row in range(1024)]
    for name in ("in", "logs"):
        (tmp_path / name).mkdir()
    for start in range(0, 1024, 256):
        rows = {"row": range(start, start + 256), "text": texts[start : start + 256]}
        pq.write_table(pa.table(rows), tmp_path / "in" / f"{start}.parquet")

    # Without this file Ray asks the clouds' metadata services where it runs, even with usage
    # statistics off. Without clusters, it keeps to the loopback address.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    alone = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as short:  # for the paths of its sockets
        folders = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "EXAMPLE": str(EXAMPLE)}
        run_python(DRIVER, timeout=900, HF_HUB_OFFLINE="1", **alone, **folders)

    written = pq.read_table(tmp_path / "out").sort_by("row").to_pydict()
    assert written["text"] == texts
    for row in (0, 100, 255):
        expected = model(**tokenize(texts[row], return_tensors="pt")).last_hidden_state[0].mean(0)
        assert torch.cosine_similarity(torch.tensor(written["embedding"][row]), expected, 0) > 0.999
    assert len([*tmp_path.glob(".cache/primcache/*.safetensors")]) == 1
    totals = json.loads((tmp_path / "report.json").read_text())["primcache"]
    assert totals["processes"] == len([*tmp_path.glob("logs/*/*.log")]) == 2
    assert totals["executions"] > 32 * 12
    assert totals["pack_ms"] == 0
