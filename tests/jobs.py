"""Small tables whose labels and fields a tiny model can learn, and helpers to train on them."""

import csv
import json
import random
from pathlib import Path

from morph_trl.cli.main import main

TOPICS = {"card_lost": "cats", "card_late": "story", "Refund": "garden"}  # label: the word that gives it away
FILLER = ["the", "three", "little", "she", "said", "hello", "and", "they", "played", "a", "time", "words"]


def labelled(count, seed=0):
    rng = random.Random(seed)
    labels = [list(TOPICS)[index % 3] for index in range(count)]
    return [{"text": " ".join([*rng.choices(FILLER, k=4), TOPICS[label]]), "category": label} for label in labels]


def with_fields(count, seed=0):
    fields = {"card_lost": {"pet": "cats", "n": 3}, "card_late": {}, "Refund": {"place": "garden"}}
    return [{"text": row["text"], "fields": fields[row["category"]]} for row in labelled(count, seed)]


def write(path, rows):
    path = Path(path)
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
            table.writeheader()
            table.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if str(path).endswith(".csv") else map(json.loads, file))


def train(model, output, data, *flags, epochs=12):
    command = ["sft", "--model_name_or_path", model, "--output_dir", output, "--dataset_name", data]
    quiet = ["--disable_tqdm", "true", "--logging_steps", "1000", "--learning_rate", "1e-2"]
    assert main([*map(str, command), *quiet, "--num_train_epochs", str(epochs), *map(str, flags)]) == 0
    return str(output)
