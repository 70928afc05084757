"""The build pipeline. `build.build` runs these stages in order:

    selection     chooses the source videos, and defines the reasons to build, keep, drop or skip one
    plan          plans every selected video; `video_plan` samples one video's rows and divides them into shards
    changes       compares the plan with the output dataset, and decides the action for each video
    runner        runs a `shard_job` for each shard, which writes into a `staging` directory
    commit        moves complete videos into the dataset, with the manifest and the dataset card

`shard_job.write_rows` shows triplet sampling, undistortion, pose composition and Parquet writing in sequence.
"""
