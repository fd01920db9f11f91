"""Several processes as one job: ranks, ZeRO, and tensor and sequence parallelism."""
