# kubectl apply -f examples/cluster/kubernetes.yaml, with your own image, volume and data.
apiVersion: v1
kind: Service
metadata:
  name: serrate
spec:
  clusterIP: None  # Each pod gets a name, such as serrate-0.serrate.
  publishNotReadyAddresses: true
  selector:
    job-name: serrate
---
apiVersion: batch/v1
kind: Job
metadata:
  name: serrate
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimit: 24
  template:
    spec:
      subdomain: serrate
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120  # to save a checkpoint after SIGTERM
      containers:
        - name: train
          image: your-image  # with a CUDA build of torch, a C compiler and serrate
          command: [torchrun]
          args:
            - --nnodes=8
            - --nproc-per-node=8
            - --max-restarts=3
            - --rdzv-backend=c10d
            - --rdzv-endpoint=serrate-0.serrate:29400
            - --rdzv-id=serrate
            - -m
            - serrate
            - train
            - /shared/clicks
            - --recipe=/shared/recipe.toml
            - --out=/shared/run
            - --device=cuda
            - --resume
          env:
            - {name: OMP_NUM_THREADS, value: "8"}
            - {name: SERRATE_CACHE, value: /scratch/serrate}
            - {name: TRITON_CACHE_DIR, value: /scratch/triton}
          resources:
            limits: {nvidia.com/gpu: 8, cpu: 64, memory: 512Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}  # NCCL needs more than a pod's 64 MB.
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: shared}}  # ReadWriteMany
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
