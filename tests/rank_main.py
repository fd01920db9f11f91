"""What each rank of `helpers.on_ranks` runs."""

import gc
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import faults
import torch
from helpers import call

from config.process import exit_without_teardown


def main():
    plan = Path(sys.argv[1])
    # NCCL wants a card for each rank. Over gloo, ranks can share one.
    enough = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("nccl" if enough else "gloo")
    results, linear = {}, torch.nn.functional.linear
    for name, (command, fault) in json.loads(plan.read_text()).items():
        print(f"job {name}", flush=True)
        with getattr(faults, fault[0])(*fault[1:]) if fault else nullcontext():
            results[name] = call([word.replace("RANK", os.environ["RANK"]) for word in command])
        torch.nn.functional.linear = linear  # ZeRO-3 leaves its own in its place.
        gc.freeze()  # DeepSpeed collects often, and need not search the libraries each time.
    plan.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


main()
exit_without_teardown(0)
