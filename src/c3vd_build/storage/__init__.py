"""The on-disk dataset format: schema, Parquet shards, trajectories, meshes, manifest and dataset card."""
