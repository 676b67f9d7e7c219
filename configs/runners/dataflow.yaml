# Google Cloud Dataflow. Needs the extra `gcp`, and input and output on gs:// or s3://.
#   featpack run job.yaml configs/runners/dataflow.yaml --project=NAME --region=REGION --temp_location=gs://BUCKET/temp
runner: DataflowRunner
# no_staging: true  # with an image that has featpack
beam:
  # project: NAME
  # region: us-central1
  # temp_location: gs://BUCKET/temp
  # sdk_container_image: REGISTRY/featpack:TAG  # built from deploy/Dockerfile
  machine_type: n2-standard-4
  max_num_workers: 16
  # Dataflow runs a worker process for each core. A unit keeps one core busy, so more threads would only take memory.
  number_of_worker_harness_threads: 1
