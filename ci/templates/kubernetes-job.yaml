# The suite in four shards, a GPU each. Needs AMD's device plugin, an image with ROCm and
# hsa-stress, and a ReadWriteMany claim. Afterwards: hsa-stress report /results/shard-* --out report
apiVersion: batch/v1
kind: Job
metadata:
  name: hsa-stress
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # No retries, since a rare failure is the finding; and one shard's failure stops no other.
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: hsa-stress
          image: YOUR_IMAGE
          command: [sh, -c]
          # Kubernetes counts from 0, and --shard from 1.
          args:
            - >
              shard=`expr "$JOB_COMPLETION_INDEX" + 1`;
              exec hsa-stress run --device hardware --expect-gpus 1
              --shard "$shard/4" --out "/results/shard-$shard"
          resources:
            requests:
              cpu: 4
              memory: 16Gi
            limits:
              memory: 16Gi
              amd.com/gpu: 1
          volumeMounts:
            - { name: results, mountPath: /results }
      volumes:
        - name: results
          persistentVolumeClaim: { claimName: hsa-stress-results }
