import json
import sys
from pathlib import Path

import torch
from processes import free_address, run, running
from safetensors.torch import save_file

EXAMPLES = Path(__file__).parent.parent / "examples"


def last_json(output):
    return json.loads(output.splitlines()[-1])


def test_two_sites_learn_the_same_language_model_from_files_saved_differently(tmp_path):
    text = "".join(f"{number} squared is {number**2}.\n" for number in range(300))
    (tmp_path / "0.txt").write_text(text)
    (tmp_path / "1.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    addresses = [free_address() for _ in range(2)]

    def site(number):
        flags = f"--listen {addresses[number]} --meet {addresses[0]} --size 2 --encoding int8"
        flags += " --rounds 4 --inner-steps 10 --width 32"
        program = [sys.executable, EXAMPLES / "diloco_lm.py", tmp_path / f"{number}.txt"]
        return running([*program, *flags.split()])

    with site(0) as first, site(1) as second:
        results = [last_json(process.communicate()[0]) for process in (first, second)]
    # An untrained model's loss is ln 256, which is 5.5.
    assert results[0] == results[1] and results[0]["loss"] < 3


def test_graphsage_finds_communities_that_only_the_neighbours_show(tmp_path):
    torch.manual_seed(1)
    count, classes = 600, 3
    labels = torch.arange(count) % classes
    sources = torch.randint(count, (6000,))
    destinations = (sources + classes * torch.randint(count, (6000,))) % count
    edges = "".join(f"{a},{b}\n" for a, b in zip(sources.tolist(), destinations.tolist()))
    (tmp_path / "edges.csv").write_text(f"src,dst\n{edges}")
    part = torch.arange(count) // 200
    nodes = {f"{name}_mask": part == n for n, name in enumerate(["train", "val", "test"])}
    # Alone, a node's features give its class about half of the time.
    nodes |= {
        "feat": torch.eye(classes)[labels] + 1.5 * torch.randn(count, classes),
        "label": labels,
    }
    save_file(nodes, tmp_path / "nodes.safetensors")

    command = [sys.executable, EXAMPLES / "graphsage.py", tmp_path, "--epochs=8"]
    done = run(command)
    assert done.returncode == 0, done.stderr
    assert last_json(done.stdout)["test_accuracy"] > 0.85


def test_the_recommender_learns_which_genre_each_hashed_user_likes():
    done = run([sys.executable, EXAMPLES / "recommender.py", "--users=2000"])
    assert done.returncode == 0, done.stderr
    result = last_json(done.stdout)
    assert result["auc"] > 0.9 and (result["users"], result["items"]) == (2000, 1000)


def test_link_prediction_finds_held_out_links_within_communities(tmp_path):
    torch.manual_seed(1)
    count, communities = 400, 10
    sources = torch.randint(count, (2000,))
    destinations = (sources + communities * torch.randint(count, (2000,))) % count
    edges = "".join(f"{a},{b}\n" for a, b in zip(sources.tolist(), destinations.tolist()))
    (tmp_path / "edges.csv").write_text(f"src,dst\n{edges}")
    # The features are noise, so only the graph shows the communities.
    save_file({"feat": torch.randn(count, 64)}, tmp_path / "nodes.safetensors")
    done = run([sys.executable, EXAMPLES / "link_prediction.py", tmp_path])
    assert done.returncode == 0, done.stderr
    assert last_json(done.stdout)["test_auc"] > 0.85
