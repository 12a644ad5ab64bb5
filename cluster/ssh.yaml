# Your own Linux machines, over SSH. docs/clusters.md has the steps.

# ---- Fill these in ------------------------------------------------------------------------------
provider:
  type: local
  head_ip: HEAD_IP
  worker_ips: [WORKER_IP]
auth:
  ssh_user: SSH_USER
  ssh_private_key: SSH_KEY_FILE # a key for this cluster alone, since the head gets a copy
# -------------------------------------------------------------------------------------------------

cluster_name: storyray

auth_mode: token
file_mounts: # from the folder that holds cluster/
  ~/storyray-setup/install.sh: cluster/install.sh
  ~/storyray-setup/requirements.txt: cluster/requirements.txt
  ~/storyray-setup/constraints.txt: constraints.txt
setup_commands: [bash ~/storyray-setup/install.sh]
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # Ray's default autoscaler never starts the workers of this provider. And Ray guesses a
  # machine's address from its route to the internet, so it is told the one that SSH came in on.
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0
    ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
