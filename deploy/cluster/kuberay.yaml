# UNTESTED: no Kubernetes cluster has ever run this. See docs/cluster.md.
#
# It needs KubeRay 1.6 or later, hosts with KVM and the label firecell=node, an image with
# firecell[cluster], the packages that `firecell setup` installs, and ray[default] and wget for
# KubeRay's probes. It also needs a claim `firecell-coordinator`, and:
#   kubectl create secret generic firecell-ray --from-literal=auth_token="$(openssl rand -hex 32)"
#
# The daemons are not in Ray's pods, which KubeRay replaces when the head is lost. The two share the
# host's network and the home. A daemon's container takes its VMMs with it, so drain a node first.
# The coordinator is in one of Ray's pods, so here losing the head stops all calls until that is back.

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: firecell-daemon
spec:
  selector:
    matchLabels: {app: firecell-daemon}
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: firecell-daemon}
    spec:
      nodeSelector: {firecell: node}
      hostNetwork: true
      terminationGracePeriodSeconds: 900
      containers:
        - name: daemon
          image: registry.example.com/firecell:0.1.0
          command:
            - sh
            - -c
            - |
              firecell setup || exit
              trap 'firecell daemon stop; exit' TERM
              while :; do
                tail -f /dev/null --pid="$(firecell daemon start | sed -n 's/^pid: //p')" & wait
                sleep 1
              done
          env:
            - {name: FIRECELL_HOME, value: /var/lib/firecell/home}
            - {name: FIRECELL_CACHE, value: /var/lib/firecell/cache}
            - {name: FIRECELL_BACKEND, value: firecracker}
          # For KVM, namespaces and cgroups.
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: state, mountPath: /var/lib/firecell}
      volumes:
        - name: state
          hostPath: {path: /var/lib/firecell, type: DirectoryOrCreate}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: firecell
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: firecell-ray}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: ray
            image: registry.example.com/firecell:0.1.0
  workerGroupSpecs:
    - groupName: nodes
      replicas: 3
      minReplicas: 3
      maxReplicas: 3
      # What each host offers to machines, and not what this pod uses.
      rayStartParams: {num-cpus: "32", memory: "257698037760"}
      template:
        metadata:
          labels: {app: firecell-ray-node}
        spec:
          nodeSelector: {firecell: node}
          hostNetwork: true
          dnsPolicy: ClusterFirstWithHostNet
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {app: firecell-ray-node}
          containers:
            - name: ray
              image: registry.example.com/firecell:0.1.0
              env:
                - {name: FIRECELL_HOME, value: /var/lib/firecell/home}
              securityContext: {runAsUser: 0}
              volumeMounts:
                - {name: state, mountPath: /var/lib/firecell}
          volumes:
            - name: state
              hostPath: {path: /var/lib/firecell, type: DirectoryOrCreate}
    - groupName: coordinator
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: firecell-coordinator}
        spec:
          # The coordinator's driver needs the raylet beside it, and its sockets.
          shareProcessNamespace: true
          containers:
            - name: ray
              image: registry.example.com/firecell:0.1.0
              volumeMounts:
                - {name: ray, mountPath: /tmp/ray}
            - name: coordinator
              image: registry.example.com/firecell:0.1.0
              command:
                - firecell
                - serve
                - --cluster=firecell-head-svc:6379
                - --listen=0.0.0.0:8765
                - --public-url=https://firecell.example.com
              env:
                - {name: FIRECELL_HOME, value: /var/lib/firecell/home}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: firecell-ray, key: auth_token}
              volumeMounts:
                - {name: ray, mountPath: /tmp/ray}
                - {name: state, mountPath: /var/lib/firecell}
          volumes:
            - {name: ray, emptyDir: {}}
            - name: state
              persistentVolumeClaim: {claimName: firecell-coordinator}
---
# Put a proxy that adds TLS in front of this.
apiVersion: v1
kind: Service
metadata:
  name: firecell
spec:
  selector: {app: firecell-coordinator}
  ports:
    - {port: 8765}
