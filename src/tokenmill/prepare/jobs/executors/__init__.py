"""Where work runs. An executor calls a job on each task, and passes on what the job yields."""
