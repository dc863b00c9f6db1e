# For `ray up`: a head that starts up to four GPU workers and four CPU workers on EC2.
# Set the image, the region and ImageId, and see docs/guides/deploy.md for the rest.
cluster_name: tabtransformer
auth_mode: token  # `ray up` copies your RAY_AUTH_TOKEN to every node
max_workers: 8
idle_timeout_minutes: 5

# Ray's own security group admits SSH, and traffic between the nodes. Add no rules to it.
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: tabtransformer:0.3.0
  container_name: tabtransformer
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # only drivers run here
    node_config:
      <<: &machine
        ImageId: ami-REPLACE  # Ubuntu with Docker, NVIDIA's container toolkit and its driver
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
        MetadataOptions: {HttpTokens: required}
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: tabtransformer-head}
  gpu:
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_run_options: [--gpus=all]
    node_config:
      <<: *machine
      InstanceType: g5.2xlarge  # one A10G with 24 GB
      IamInstanceProfile: {Name: tabtransformer-worker}
  cpu:
    max_workers: 4
    resources: {CPU: 4}
    node_config:
      <<: *machine
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: tabtransformer-worker}

# Your folder holds one file, `env`, with the MLFLOW_TRACKING_* variables and AWS_DEFAULT_REGION.
file_mounts:
  ~/credentials: ~/.config/tabtransformer/aws

# Ray's defaults would install packages that the image has.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/credentials/env && RAY_AUTH_TOKEN=$(cat ~/.ray/auth_token) &&
    RAY_enable_autoscaler_v2=1 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/credentials/env && RAY_AUTH_TOKEN=$(cat ~/.ray/auth_token) &&
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
