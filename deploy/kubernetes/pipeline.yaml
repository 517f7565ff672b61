# The workers and the server, on one store. They read their settings from secrets:
#
#   kubectl create secret generic gputrail --from-literal=GPUTRAIL_KAFKA=kafka:9092
#   kubectl create secret generic gputrail-http --from-literal=GPUTRAIL_HTTP_TOKEN=$(openssl rand -hex 24)
#
# Jobs' pods get the first of these too. So a bucket's keys go in a third, `gputrail-s3`.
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
            - secretRef:
                name: gputrail-s3
                optional: true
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
                name: gputrail-s3
                optional: true
            - secretRef:
                name: gputrail-http
          env:
            - name: GPUTRAIL_STORE
              value: /data/gputrail/store
            - name: GPUTRAIL_SPOOL # for the OTLP that it receives
              value: /data/gputrail/received
            - name: GPUTRAIL_HTTP_BIND
              value: 0.0.0.0
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Each of the Service's names. Change the last if the cluster has another domain.
            - name: GPUTRAIL_HTTP_ALLOWED_HOSTS
              value: >-
                gputrail gputrail.$(NAMESPACE) gputrail.$(NAMESPACE).svc
                gputrail.$(NAMESPACE).svc.cluster.local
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
