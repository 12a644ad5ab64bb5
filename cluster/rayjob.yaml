# One run on Kubernetes, with KubeRay 1.6 or later. docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: storyray}
spec:
  # ---- Fill these in ----------------------------------------------------------------------------
  entrypoint: python -m storyray train gpu --data s3://BUCKET/stories.csv --out s3://BUCKET/runs/first
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          serviceAccountName: &account SERVICE_ACCOUNT # one that can use the bucket, and no more
          containers:
            - image: &image IMAGE # from cluster/Dockerfile
              # ----------------------------------------------------------------------------------
              name: head
              resources: {limits: {cpu: "4", memory: 16Gi}}
      rayStartParams: {disable-usage-stats: "true"}
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    workerGroupSpecs:
      - groupName: trainers
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {resources: '"{\"storyray_trainers\": 1}"'}
        template: &worker
          spec:
            serviceAccountName: *account
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: *image
                resources: {limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}}
      - groupName: actors # samplers and scorers keep nothing, so these may go on spot nodes
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {resources: '"{\"storyray_actors\": 1}"'}
        template: *worker
  backoffLimit: 2 # a new cluster resumes the run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
---
# Ray pods in this namespace take connections from each other, the submitter and the operator alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: storyray}
spec:
  podSelector: {matchLabels: {ray.io/is-ray-node: "yes"}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/is-ray-node: "yes"}}
        - podSelector: {matchLabels: {job-name: storyray}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
