# Google Cloud. Run gcp-access.sh first; docs/clusters.md has the steps.

# ---- Fill these in ------------------------------------------------------------------------------
provider:
  project_id: PROJECT
  region: REGION
  availability_zone: ZONE # one that has L4 GPUs
  yours:
    head: &head_account storyray-head@PROJECT.iam.gserviceaccount.com
    worker: &worker_account storyray-worker@PROJECT.iam.gserviceaccount.com
  # -----------------------------------------------------------------------------------------------
  type: gcp
  cache_stopped_nodes: false # a stopped node's disk would still be paid for

cluster_name: storyray
max_workers: 8
idle_timeout_minutes: 5
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 4}
    node_config: &node
      machineType: n2-standard-4
      serviceAccounts:
        - {email: *head_account, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      networkInterfaces:
        - network: global/networks/storyray
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  trainers: # on demand, since losing one restarts all from a checkpoint
    max_workers: 2
    resources: {CPU: 8, GPU: 1, storyray_trainers: 1}
    node_config: &worker
      <<: *node
      machineType: g2-standard-8 # which comes with one L4
      serviceAccounts:
        - {email: *worker_account, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      scheduling: {onHostMaintenance: TERMINATE}
  actors: # samplers and scorers keep nothing, so spot instances do
    max_workers: 4
    resources: {CPU: 4, GPU: 1, storyray_actors: 1}
    node_config:
      <<: *worker
      machineType: g2-standard-4
      scheduling: &spot
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
  cpus: # the narrative agent's runners and trials
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      <<: *worker
      machineType: n2-standard-16
      scheduling: *spot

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
