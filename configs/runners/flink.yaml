# A Flink session cluster, with a pool of Beam workers beside each task manager (deploy/Dockerfile, --worker_pool).
#   featpack run job.yaml configs/runners/flink.yaml --flink_master=HOST:8081 --workers 16
# For the job to survive a lost task manager, the cluster's own config must set restart-strategy.type.
runner: FlinkRunner
workers: 4  # Flink's parallelism: at most the cluster's free slots
# shared_paths: true  # if input and output are on a disk that every worker mounts
beam:
  flink_master: localhost:8081
  # Uploads the job and the staged package as one jar, so this machine needs no Java and may go away.
  flink_submit_uber_jar: true
  environment_type: EXTERNAL
  environment_config: localhost:50000  # the pool, as a task manager sees it
