"""What runs on the cluster's workers. Importing this package imports nothing else."""
