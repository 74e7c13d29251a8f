"""Starting and stopping a job's processes, here or under Slurm."""
