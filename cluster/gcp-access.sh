#!/usr/bin/env bash
# Once for each project: the network and the two service accounts that gcp.yaml names.
#
#   bash cluster/gcp-access.sh PROJECT BUCKET SSH_FROM      # SSH_FROM as in 203.0.113.7/32
set -euo pipefail
project=${1:?the project} bucket=${2:?the name of the bucket} ssh_from=${3:?who may use SSH}
export CLOUDSDK_CORE_PROJECT=$project
head=storyray-head@$project.iam.gserviceaccount.com
worker=storyray-worker@$project.iam.gserviceaccount.com

gcloud services enable compute.googleapis.com iam.googleapis.com cloudresourcemanager.googleapis.com

# A network of its own, since the default one opens SSH to the world.
gcloud compute networks create storyray --subnet-mode=auto
gcloud compute firewall-rules create storyray-ssh --network=storyray --allow=tcp:22 \
  --source-ranges="$ssh_from"
gcloud compute firewall-rules create storyray-nodes --network=storyray --allow=tcp,udp,icmp \
  --source-ranges=10.128.0.0/9

gcloud iam service-accounts create storyray-head
gcloud iam service-accounts create storyray-worker
sleep 60 # a new account takes up to a minute to be known everywhere
for account in "$head" "$worker"; do
  gcloud storage buckets add-iam-policy-binding "gs://$bucket" \
    --member="serviceAccount:$account" --role=roles/storage.objectUser
done

# The head starts and ends workers, and may give them the worker's account and no other.
gcloud projects add-iam-policy-binding "$project" \
  --member="serviceAccount:$head" --role=roles/compute.instanceAdmin.v1
gcloud iam service-accounts add-iam-policy-binding "$worker" \
  --member="serviceAccount:$head" --role=roles/iam.serviceAccountUser
