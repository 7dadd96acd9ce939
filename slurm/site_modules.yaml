# A cluster with environment modules and per-node GPU requests. Copy it, edit it, and pass it with --site.
partition: gpu
cpu_partition: cpu
account: my-project
qos: normal
cpu_account: my-cpu-project
gpu_style: gres
gpu_type: a100
memory_style: mem
setup:
  - module load cuda
cpu_setup: []
max_submit_jobs: 500
cache: $SCRATCH/sser_hpc
