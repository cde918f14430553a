"""How the ranks of a job talk to each other: MPI between hosts, and NCCL between GPUs."""
