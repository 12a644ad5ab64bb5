# AWS. Create aws-access.yaml's stack first; docs/clusters.md has the steps.

# ---- Fill these in ------------------------------------------------------------------------------
provider:
  region: REGION
  yours:
    image: &image AMI_ID
    security_group: &security_group SECURITY_GROUP_ID
  # -----------------------------------------------------------------------------------------------
  type: aws
  cache_stopped_nodes: false # a stopped node's disk would still be paid for

cluster_name: storyray # aws-access.yaml lets the head end only the instances of this name
max_workers: 8
idle_timeout_minutes: 5
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 4}
    node_config: &node
      InstanceType: m6i.xlarge
      ImageId: *image
      SecurityGroupIds: [*security_group]
      IamInstanceProfile: {Name: storyray-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  trainers: # on demand, since losing one restarts all from a checkpoint
    max_workers: 2
    resources: {CPU: 8, GPU: 1, storyray_trainers: 1}
    node_config:
      <<: *node
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: storyray-worker}
  actors: # samplers and scorers keep nothing, so spot instances do
    max_workers: 4
    resources: {CPU: 4, GPU: 1, storyray_actors: 1}
    node_config:
      <<: *node
      InstanceType: g6.xlarge
      IamInstanceProfile: {Name: storyray-worker}
      InstanceMarketOptions: {MarketType: spot}
  cpus: # the narrative agent's runners and trials
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      <<: *node
      InstanceType: m6i.4xlarge
      IamInstanceProfile: {Name: storyray-worker}
      InstanceMarketOptions: {MarketType: spot}

auth_mode: token
file_mounts: # from the folder that holds cluster/
  ~/storyray-setup/install.sh: cluster/install.sh
  ~/storyray-setup/requirements.txt: cluster/requirements.txt
  ~/storyray-setup/constraints.txt: constraints.txt
setup_commands: [bash ~/storyray-setup/install.sh]
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
