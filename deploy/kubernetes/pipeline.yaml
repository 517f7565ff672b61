# The workers and the server, on one store. They read their settings from a secret:
#
#   kubectl create secret generic gputrail --from-literal=GPUTRAIL_KAFKA=kafka:9092
#   kubectl create secret generic gputrail-http --from-literal=GPUTRAIL_HTTP_TOKEN=$(openssl rand -hex 24)
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gputrail-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 150Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gputrail-ingest
spec:
  replicas: 2
  selector:
    matchLabels: { app: gputrail-ingest }
  template:
    metadata:
      labels: { app: gputrail-ingest }
    spec:
      enableServiceLinks: false # or the Service would add GPUTRAIL_ variables
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: ingest
          image: gputrail # built from the Dockerfile, in your own registry
          args: [ingest]
          envFrom:
            - secretRef:
                name: gputrail
          env:
            - name: GPUTRAIL_STORE
              value: /data/gputrail/store
          volumeMounts:
            - name: store
              mountPath: /data/gputrail
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: gputrail-store
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gputrail-serve
spec:
  replicas: 1
  selector:
    matchLabels: { app: gputrail-serve }
  template:
    metadata:
      labels: { app: gputrail-serve }
    spec:
      enableServiceLinks: false # or the Service would add GPUTRAIL_ variables
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: serve
          image: gputrail
          args: [serve]
          envFrom:
            - secretRef:
                name: gputrail
            - secretRef:
                name: gputrail-http
          env:
            - name: GPUTRAIL_STORE
              value: /data/gputrail/store
            - name: GPUTRAIL_SPOOL # for the OTLP that it receives
              value: /data/gputrail/received
            - name: GPUTRAIL_HTTP_BIND
              value: 0.0.0.0
            - name: GPUTRAIL_HTTP_ALLOWED_HOSTS
              value: gputrail
          ports:
            - containerPort: 4318
          # /healthz fails while Kafka does, which is no reason to stop answering queries.
          readinessProbe:
            tcpSocket: { port: 4318 }
          volumeMounts:
            - name: store
              mountPath: /data/gputrail
          resources:
            requests: { cpu: "2", memory: 4Gi }
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: gputrail-store
---
apiVersion: v1
kind: Service
metadata:
  name: gputrail
spec:
  selector: { app: gputrail-serve }
  ports:
    - port: 4318
