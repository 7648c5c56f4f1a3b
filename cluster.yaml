# A Ray cluster on AWS: a CPU head, and GPU workers that a sweep starts and lets go. See docs/cluster.md.
# Make the two instance profiles that it describes, replace each CHANGE_ME, then from this folder:
#
#   ray get-auth-token --generate
#   ray up cluster.yaml
#   ray dashboard cluster.yaml      # the only way in: an SSH tunnel to localhost:8265, and the token
cluster_name: feedbench
max_workers: 4
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, so that the network between nodes is the same in every trial
  cache_stopped_nodes: false
  # Ray's own security group lets in SSH and the nodes' traffic among themselves, and nothing else.

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: feedbench
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_memory_monitor_refresh_ms=0  # or Ray kills a node's warm workers for what one loader allocates
    - --env FEEDBENCH_HOME=/mnt/shared/feedbench  # where a job's relative --output-dir and --data-dir lead
    - --volume /mnt/shared:/mnt/shared
  # DataLoader workers and Ray's object store both live in shared memory.
  head_run_options: [--shm-size=8g]
  worker_run_options: [--shm-size=96g, --gpus=all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver and nothing that is measured
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      # With none named, Ray takes an Ubuntu 18.04 image, whose driver is too old for torch. This prints a current one:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      ImageId: ami-CHANGE_ME
      IamInstanceProfile: {Name: feedbench-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    resources: {CPU: 48, GPU: 4}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g5.12xlarge
      ImageId: ami-CHANGE_ME  # the head's
      IamInstanceProfile: {Name: feedbench-worker}  # Ray gives a worker none, and so no way into S3
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}

file_mounts:
  ~/feedbench-source: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git", "**/.git/**"]

# On each host, outside the container. The EFS file system must accept NFS from the nodes' security group.
initialization_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y nfs-common
  - sudo mkdir -p /mnt/shared
  - mountpoint -q /mnt/shared || sudo mount -t nfs4 -o nfsvers=4.1,hard CHANGE_ME.efs.us-west-2.amazonaws.com:/ /mnt/shared
  - sudo install -d -o 1000 -g 100 /mnt/shared/feedbench

setup_commands:
  - pip install --no-deps -r ~/feedbench-source/requirements.txt
  - pip install --no-deps ~/feedbench-source

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
