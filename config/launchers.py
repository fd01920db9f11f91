"""Which rank this process is. torchrun and deepspeed say so in the words that torch reads."""

import os
import re
import zlib

from config.errors import UserError

OURS = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# MPI's come first, since mpirun may itself run within a SLURM step.
THEIRS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
ON_THIS_NODE = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
JOB = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")


def under_launcher() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank_count() -> int:
    return int(os.environ["WORLD_SIZE"]) if under_launcher() else 1


def adopt_launcher() -> None:
    """Put what srun or mpirun says into those words. One task, or a shell's, is no launched job."""
    env = os.environ
    names = next((names for names in THEIRS if env.keys() >= set(names)), None)
    is_shell = names is THEIRS[-1] and "SLURM_PTY_PORT" in env
    if under_launcher() or not names or env[names[1]] == "1" or is_shell:
        return
    env.update({ours: env[theirs] for ours, theirs in zip(OURS, names, strict=True)})
    # Jobs that share a node need ports of their own. These lie below the ephemeral ones.
    job = zlib.crc32(repr([env.get(name) for name in JOB]).encode())
    env.setdefault("MASTER_PORT", str(20000 + job % 10000))
    if "MASTER_ADDR" in env:
        return
    if env["WORLD_SIZE"] in map(env.get, ON_THIS_NODE):
        env["MASTER_ADDR"] = "127.0.0.1"
    elif nodes := env.get("SLURM_STEP_NODELIST" if names is THEIRS[-1] else "SLURM_JOB_NODELIST"):
        env["MASTER_ADDR"] = re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]
    else:
        raise UserError(
            "mpirun does not say where rank 0 runs; give every rank that node's name as "
            "MASTER_ADDR, as with mpirun -x MASTER_ADDR=node1"
        )
