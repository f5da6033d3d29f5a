version: 1
kind: mpi
name: train
image: registry.example/trainer:1.4
command: [python, train.py]
args: [--rate, 1.10]
workers: 2
resources_per_worker: {cpu: 8, memory: 32Gi, gpu: 4}
env_vars:
  MODE: fast
  TOKEN: {secret: hub, key: token}
mounts:
  /data: {pvc: imagenet, read_only: true}
files:
  /etc/train.ini: {text: "epochs = 3\n"}
pod: {tolerations: ["gpu=yes:NoSchedule"]}
launcher: {resources: {cpu: 1}}
clean_pod_policy: Running
time_limits: {run: 2h}
get_logs: false
