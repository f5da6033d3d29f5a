# Optional: native jobs with `scheduling.gang`. On kubeflow, the controller makes the PodGroup.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-gangs
rules:
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-gangs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-gangs}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
