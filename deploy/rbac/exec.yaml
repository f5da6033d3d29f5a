# Optional, and for people rather than for Airflow: `airflow-mpi exec`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-mpi-exec
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-mpi-exec
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-mpi-exec}
subjects:
  - {kind: ServiceAccount, name: airflow-mpi}
