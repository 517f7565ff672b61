# A recorded job. Its shipper is a sidecar (Kubernetes 1.29 or later), which is stopped after the
# job has ended and first sends what is left. Both must run as the same user.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false # or the Service would add GPUTRAIL_ variables
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsUser: 10001
      initContainers:
        - name: ship
          image: gputrail # built from the Dockerfile, in your own registry
          restartPolicy: Always
          args: [ship]
          envFrom:
            - secretRef:
                name: gputrail # Kafka's settings, and nothing that opens the store
          env:
            - name: GPUTRAIL_SPOOL
              value: /data/gputrail/spool
          volumeMounts:
            - name: spool
              mountPath: /data/gputrail
          startupProbe: # the job waits until the spool is the shipper's
            exec:
              command: [test, -e, /data/gputrail/spool/destination]
            periodSeconds: 1
            failureThreshold: 60
          resources:
            requests: { cpu: 100m, memory: 200Mi }
      containers:
        - name: train
          image: your-training-image # with gputrail installed
          command: [gputrail, run, --service, train, --, python, train.py]
          env:
            - name: GPUTRAIL_SPOOL
              value: /data/gputrail/spool
            # If the image named a store, the events would go there and not to the shipper.
            - name: GPUTRAIL_STORE
              value: ""
            # So that the rings outlast this container, and the shipper can recover a crash.
            - name: GPUTRAIL_RING_DIR
              value: spool
          volumeMounts:
            - name: spool
              mountPath: /data/gputrail
          resources:
            limits:
              nvidia.com/gpu: 8
      volumes:
        - name: spool
          emptyDir:
            sizeLimit: 4Gi
