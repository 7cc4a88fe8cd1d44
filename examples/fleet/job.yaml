# Eight pods compile a volume of models into the shared cache, each model once.
# The image has ortcache[remote] and the app's onnxruntime. Run it on the kind of node that serves.
apiVersion: batch/v1
kind: Job
metadata:
  name: compile-models
spec:
  parallelism: 8
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: push
          image: your-app
          command: [ortcache, push, /models]
          env:
            - { name: ORTCACHE_REMOTE, value: "s3://bucket/ortcache" }
          envFrom:
            - secretRef: { name: bucket-credentials }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
