"""Make each logger offline, and read back what it wrote from its own files.

    logger = make_logger("wandb", tmp_path)
    quiet_trainer(logger=logger).fit(...)
    logged = read_back(logger)           # ends the W&B run or the Comet experiment
    logged.scalars["train/loss"]         # [(step, value), ...] in the order written

Nothing here uses the package's own readers, so that they can be compared with it.
"""

import csv
import html
import io
import json
import os
import re
import struct
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lightning.pytorch import loggers
from PIL import Image

from lightning_ext.writers import JSONLogger

BACKENDS = ("tensorboard", "wandb", "comet", "mlflow", "csv", "json")


class Bins(NamedTuple):
    edges: np.ndarray
    counts: np.ndarray


class Table(NamedTuple):
    """TensorBoard, Comet and MLflow keep cells as strings."""

    columns: list
    rows: list


class Logged(NamedTuple):
    """Each field maps a name to a list of ``(step, value)``. An image is an array of pixels."""

    scalars: dict
    histograms: dict
    images: dict
    texts: dict
    tables: dict


def make_logger(backend, folder, namespace=loggers, **options):
    """Return a logger that writes below ``folder/backend``."""
    folder = Path(folder, backend).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if backend == "wandb":
        for kind in ("DATA", "CACHE", "CONFIG"):
            os.environ[f"WANDB_{kind}_DIR"] = str(folder / kind.lower())
        return namespace.WandbLogger(save_dir=folder, **options)
    if backend == "comet":
        return namespace.CometLogger(
            offline_directory=str(folder), log_env_details=False, **options
        )
    if backend == "mlflow":
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return namespace.MLFlowLogger(tracking_uri=f"file:{folder / 'runs'}", **options)
    if backend == "tensorboard":
        return namespace.TensorBoardLogger(folder, default_hp_metric=False, **options)
    return {"csv": namespace.CSVLogger, "json": JSONLogger}[backend](folder, **options)


def read_back(logger):
    """Return what a logger's files hold, as a ``Logged`` of plain dictionaries."""
    logged = Logged(*(defaultdict(list) for _ in Logged._fields))
    names = (kind.__name__ for kind in type(logger).__mro__)
    next(_READERS[name] for name in names if name in _READERS)(logger, logged)
    return Logged(*map(dict, logged))


def _pixels(png):
    return np.array(Image.open(io.BytesIO(png)))


def _csv_table(text):
    columns, *rows = csv.reader(io.StringIO(text, newline=""))
    return Table(columns, rows)


def _json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _read_summaries(path, logged):
    for record in _json_lines(path):
        step, kind, name = record["step"], record["kind"], record["name"]
        if kind == "histogram":
            edges, counts = np.array(record["edges"]), np.array(record["counts"])
            if len(edges) == 2:
                edges = 2 * np.linspace(*edges / 2, len(counts) + 1)
            logged.histograms[name].append((step, Bins(edges, counts)))
        elif kind == "image":
            logged.images[name].append((step, _pixels((path.parent / record["file"]).read_bytes())))
        elif kind == "text":
            logged.texts[name].append((step, record["text"]))
        else:
            logged.tables[name].append((step, Table(record["columns"], record["rows"])))


def _read_folder(logger, logged):
    folder = Path(logger.log_dir)
    if isinstance(logger, JSONLogger):
        rows = [(row["step"], row["scalars"]) for row in _json_lines(folder / "metrics.jsonl")]
    elif (folder / "metrics.csv").exists():
        with (folder / "metrics.csv").open(newline="") as file:
            rows = [(int(row.pop("step")), row) for row in csv.DictReader(file)]
    else:
        rows = []
    for step, row in rows:
        for name, value in row.items():
            if value != "":
                logged.scalars[name].append((step, float(value)))
    _read_summaries(folder / "summaries.jsonl", logged)


def tensorboard_events(logger):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = Path(logger.log_dir).glob("events.out.tfevents.*")
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return sorted((event for event in events if event.summary.value), key=lambda e: e.wall_time)


def _read_tensorboard(logger, logged):
    for event in tensorboard_events(logger):
        for value in event.summary.value:
            step, kind, name = event.step, value.WhichOneof("value"), value.tag
            if kind == "simple_value":
                logged.scalars[name].append((step, value.simple_value))
            elif kind == "histo":
                edges = np.array([value.histo.min, *value.histo.bucket_limit])
                logged.histograms[name].append((step, Bins(edges, np.array(value.histo.bucket))))
            elif kind == "image":
                logged.images[name].append((step, _pixels(value.image.encoded_image_string)))
            elif name.endswith("/text_summary"):
                name = name.removesuffix("/text_summary")
                lines = value.tensor.string_val[0].decode().split("\n")
                if lines[0].startswith("```"):
                    logged.texts[name].append((step, "\n".join(lines[1:-1])))
                else:
                    cells = [list(map(html.unescape, line[2:-2].split(" | "))) for line in lines]
                    logged.tables[name].append((step, Table(cells[0], cells[2:])))


def _leveldb_records(data):
    position, record = 7, b""  # after W&B's own header
    while position + 7 <= len(data):
        room = -position % 32768
        if 0 < room < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield record
            record = b""


def wandb_rows(run):
    """End a W&B run and return its history."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    folder = Path(run.settings.sync_dir)
    run.finish()
    wandb.teardown()  # the oldest release closes the file only after finish has returned
    rows = []
    for data in _leveldb_records(next(folder.glob("*.wandb")).read_bytes()):
        row = {}
        for item in Record.FromString(data).history.item:
            *parents, last = list(item.nested_key) or [item.key]
            target = row
            for parent in parents:
                target = target.setdefault(parent, {})
            target[last] = json.loads(item.value_json)
        rows += [row] if row else []
    return rows


def _read_wandb(logger, logged):
    files = Path(logger.experiment.settings.files_dir)
    for row in wandb_rows(logger.experiment):
        step = row.pop("trainer/global_step", None)
        for name, value in row.items():
            if name.startswith("_"):
                continue
            if not isinstance(value, dict):
                logged.scalars[name].append((step, float(value)))
            elif value["_type"] == "histogram":
                bins = Bins(np.array(value["bins"]), np.array(value["values"]))
                logged.histograms[name].append((step, bins))
            elif value["_type"] == "image-file":
                logged.images[name].append((step, _pixels((files / value["path"]).read_bytes())))
            elif value["_type"] == "html-file":
                page = (files / value["path"]).read_text()
                text = re.search("<pre.*?>(.*)</pre>", page, re.DOTALL)[1]
                logged.texts[name].append((step, html.unescape(text)))
            else:
                table = json.loads((files / value["path"]).read_text())
                logged.tables[name].append((step, Table(table["columns"], table["data"])))


def _read_comet(logger, logged):
    from comet_ml.data_structure import Histogram

    key = logger.experiment.get_key()
    logger.experiment.end()
    buckets = np.array(Histogram().values)
    with zipfile.ZipFile(next(Path(logger.save_dir).glob(f"{key}*.zip"))) as archive:
        for message in map(json.loads, archive.read("messages.json").splitlines()):
            payload = message["payload"]
            if metric := payload.get("metric"):
                point = metric["step"], float(metric["metricValue"])
                logged.scalars[metric["metricName"]].append(point)
            if message["type"] != "file_upload" or payload["upload_type"] == "source_code":
                continue
            about, content = payload["additional_params"], archive.read(payload["file_path"])
            step, kind = about.get("step"), payload["upload_type"]
            if kind == "histogram3d":
                counts = np.zeros(len(buckets) - 1, dtype=np.int64)
                for index, count in json.loads(content)["index_values"]:
                    counts[index] = count
                logged.histograms[about["fileName"]].append((step, Bins(buckets, counts)))
            elif kind == "visualization":
                logged.images[about["figName"]].append((step, _pixels(content)))
            elif kind == "text-sample":
                logged.texts[payload["metadata"]["name"]].append((step, content.decode()))
            elif about["fileName"].endswith(".csv"):
                logged.tables[about["fileName"][:-4]].append((step, _csv_table(content.decode())))


def _by_step_and_content(path):
    """Order artifacts without their times, which may tie, or their names, which end at random."""
    step = re.search(r"step[+%_](\d+)", path.name)
    return int(step[1]) if step else -1, path.read_bytes() if path.is_file() else b""


def _read_mlflow(logger, logged):
    client, run = logger.experiment, logger.experiment.get_run(logger.run_id)
    for name in run.data.metrics:
        history = client.get_metric_history(logger.run_id, name)
        logged.scalars[name] = [(metric.step, metric.value) for metric in history]
    folder = Path(re.sub("^file:(//)?", "", run.info.artifact_uri))
    for path in sorted(folder.rglob("*.*"), key=_by_step_and_content):
        kind, *name, file = path.relative_to(folder).parts
        if kind == "histograms":
            _read_summaries(path, logged)
        elif kind == "images" and path.suffix == ".png":
            key, step = re.match(r"(.*?)[+%]step[+%](\d+)", file).groups()
            logged.images[re.sub("[~#]", "/", key)].append((int(step), _pixels(path.read_bytes())))
        elif kind in ("text", "tables") and path.is_file():
            step, text = int(file.split("_")[1]), path.read_bytes().decode()
            if kind == "text":
                logged.texts["/".join(name)].append((step, text))
            else:
                logged.tables["/".join(name)].append((step, _csv_table(text)))


_READERS = {
    "CSVLogger": _read_folder,
    "TensorBoardLogger": _read_tensorboard,
    "WandbLogger": _read_wandb,
    "CometLogger": _read_comet,
    "MLFlowLogger": _read_mlflow,
}
