# Running jobs as plain Kubernetes Jobs: backend="native".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-native
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, patch, delete]
  # These are removed with the job that owns them.
  - apiGroups: [""]
    resources: [configmaps, secrets, services]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # Under Kueue: a pod on a dead node would keep its job's quota, and the restart would wait behind it.
  # A job of one pod is paused through its Workload.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [delete, list, patch]
  # Optional. Containers without resources get small requests only if no LimitRange is seen to have a say,
  # and `doctor` reads the quotas.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-native
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-native}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
