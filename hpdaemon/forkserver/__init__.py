"""The process that imports torch once, in the job's interpreter, and forks the ranks."""
