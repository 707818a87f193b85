"""The one resumable loop that every long job runs on, and its executors."""
