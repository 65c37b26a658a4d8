"""`python both.py RANKS FOLDER` runs every program on both libraries, and saves what each gave."""

import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist

import serrate
from serrate.compat import load_checkpoint
from serrate.distributed.launch import run_workers

SOURCE = Path(__file__).with_name("programs.py")


def programs_for(library):
    module = sys.modules[name] = ModuleType(name := f"programs_{len(sys.modules)}")
    text = SOURCE.read_text("utf-8").replace("from torchrec", f"from {library}")
    exec(compile(text, SOURCE, "exec"), vars(module))
    return module


def moved_to_serrate(programs, folder, sharding):
    """The checkpoint goes into Serrate's own model and optimizers, under another plan."""
    model = serrate.shard(programs.ranker(scale=1).model, sharding)
    tables, dense = serrate.optim.split_parameters(model)
    dense.append(tables.pop(2))  # TorchRec gave its data-parallel table to the dense optimizer.
    optimizers = [
        serrate.optim.RowWiseAdagrad(tables, lr=0.2, eps=1e-8),
        torch.optim.Adam(dense, lr=0.02),
    ]
    load_checkpoint(folder, model, optimizers)
    pipeline = serrate.TrainPipeline(programs.DLRMTrain(model), optimizers)
    return [float(loss) for loss, _ in pipeline.run(programs.batches(4, seed=50))]


def run_all(folder):
    warnings.simplefilter("ignore")
    found, theirs, ours = {}, programs_for("torchrec"), programs_for("serrate.compat")
    for pair in zip(theirs.PROGRAMS, ours.PROGRAMS, strict=True):
        found[pair[0].__name__] = [program(folder) for program in pair]
    expected = found["resumed"][0][1]
    for kind in ("row_wise", "column_wise"):
        found[f"moved_{kind}"] = expected, moved_to_serrate(ours, folder / "whole", kind)
    torch.save(found, folder / f"{dist.get_rank()}.pt")


if __name__ == "__main__":
    run_workers(run_all, int(sys.argv[1]), Path(sys.argv[2]), device="cpu")
