# Apply in MonkeyCode's namespace, after changing the lines marked "yours". See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: monkeycode-bridge
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: monkeycode-bridge}
  template:
    metadata:
      labels: {app: monkeycode-bridge}
    spec:
      terminationGracePeriodSeconds: 80 # The drain, the pause after it, and 10 s of shutdown.
      enableServiceLinks: false # A Service named "bridge" would set BRIDGE_PORT.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: monkeycode-bridge}
      containers:
        - name: bridge
          image: monkeycode-bridge:0.2.0 # yours
          envFrom:
            # BRIDGE_DATABASE_URL, BRIDGE_REDIS_URL and BRIDGE_SESSION_REDIS_URL.
            - secretRef: {name: monkeycode-bridge}
          env:
            - {name: BRIDGE_PUBLIC_URL, value: "https://monkeycode.example.com"} # yours
            - {name: BRIDGE_TRUSTED_PROXIES, value: 10.244.0.0/16} # yours: the ingress's pods
            - {name: BRIDGE_OPS_HOST, value: 0.0.0.0}
            - {name: BRIDGE_MAX_CONNECTIONS, value: "20000"}
            - {name: BRIDGE_DRAIN_SECONDS, value: "60"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: ops, containerPort: 9464}
          # The ports open only once the stores answer and the schema is current.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # Drain, and let the last connections close before SIGTERM. The image has only the
            # shell's own `kill`. The bridge is process 1, unless the pod shares its process namespace.
            preStop:
              exec: {command: [sh, -c, 'kill -USR1 1 && sleep "$BRIDGE_DRAIN_SECONDS" && sleep 5']}
          resources:
            # An instance uses one core. A CPU limit would show as event-loop lag.
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: monkeycode-bridge
spec:
  selector: {app: monkeycode-bridge}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: monkeycode-bridge
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: monkeycode-bridge}
---
# Adds one path to MonkeyCode's host. The controller must terminate TLS and send this path straight
# here: MonkeyCode's own nginx would report plain HTTP, and has too few connections.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: monkeycode-bridge
  annotations:
    nginx.ingress.kubernetes.io/proxy-read-timeout: "120"
spec:
  ingressClassName: nginx # yours
  tls:
    - {hosts: [monkeycode.example.com], secretName: monkeycode-tls} # yours
  rules:
    - host: monkeycode.example.com # yours
      http:
        paths:
          - path: /api/v1/endpoints
            pathType: Prefix
            backend:
              service: {name: monkeycode-bridge, port: {name: http}}
---
# Any pod in the trusted range could claim to be the ingress, and the operations port has no login.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: monkeycode-bridge
spec:
  podSelector:
    matchLabels: {app: monkeycode-bridge}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ingress-nginx} # yours
    - ports: [{port: ops}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # yours
        - podSelector: # For `bridge top` over all instances.
            matchLabels: {app: monkeycode-bridge}
