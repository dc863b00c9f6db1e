# One pod with one GPU, for pipelines/single-v100.yaml. It fits a node with 8 CPUs and 60 GB.
# Needs KubeRay 1.6 and the Secret `tabtransformer`: see docs/guides/deploy.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tabtransformer
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: tabtransformer}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {disable-usage-stats: "true"}
    template:
      spec:
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: ray
            image: tabtransformer:0.3.0
            envFrom:
              - secretRef: {name: tabtransformer}
            resources:
              limits: {cpu: 7, memory: 48Gi, nvidia.com/gpu: 1}
