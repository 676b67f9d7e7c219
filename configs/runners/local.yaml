# This machine, which is also the default: featpack run job.yaml configs/runners/local.yaml
runner: DirectRunner
# workers: 8                              # one for each core unless given
# beam:
#   direct_running_mode: multi_processing # processes in place of threads
