# A head that starts up to four GPU workers, for pipelines/multi-gpu.yaml, and up to four CPU
# workers for reading and fine-tuning. An idle cluster is the head alone.
# Needs KubeRay 1.6 and the Secret `tabtransformer`: see docs/guides/deploy.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tabtransformer
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: tabtransformer}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # reports its limits, which the resource check reads
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}  # only drivers run here
    template:
      spec:
        containers:
          - name: ray
            image: &image tabtransformer:0.3.0
            envFrom: &credentials
              - secretRef: {name: tabtransformer}
            resources:
              limits: {cpu: 2, memory: 12Gi}
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              envFrom: *credentials
              resources:
                limits: {cpu: 4, memory: 24Gi, nvidia.com/gpu: 1}
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              envFrom: *credentials
              resources:
                limits: {cpu: 3, memory: 12Gi}
